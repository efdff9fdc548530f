# One ConfigMap, with other content on each cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
  namespace: default
  annotations:
    control.kubestellar.io/expand-templates: "true"
data:
  url: "https://{{ .clusterName }}.{{ .env }}.example.com"
  tier: '{{ or (index . "tier") "standard" }}'
---
# Properties of the cluster oslo. They win over its labels and annotations.
apiVersion: v1
kind: ConfigMap
metadata:
  name: oslo
  namespace: customization-properties
data:
  tier: gold
---
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: site
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  downsync:
    - resources: [configmaps]
      namespaces: [default]
      objectNames: [site]
