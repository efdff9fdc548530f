# A Binding without a policy: exactly this object, to exactly these clusters.
apiVersion: control.kubestellar.io/v1alpha1
kind: Binding
metadata:
  name: notice
spec:
  destinations:
    - clusterId: oslo
    - clusterId: lima
  workload:
    namespaceScope:
      - group: ""
        version: v1
        resource: configmaps
        namespace: default
        name: notice
        resourceVersion: ""
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: notice
  namespace: default
data:
  text: Maintenance on Sunday
