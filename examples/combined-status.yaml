# How many clusters have all their replicas, and which ones do not.
apiVersion: control.kubestellar.io/v1alpha1
kind: StatusCollector
metadata:
  name: by-health
spec:
  groupBy:
    - name: full
      def: has(returned.status.availableReplicas) && returned.status.availableReplicas == obj.spec.replicas
  combinedFields:
    - {name: clusters, type: COUNT}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: StatusCollector
metadata:
  name: short
spec:
  filter: has(returned.status.unavailableReplicas)
  select:
    - {name: cluster, def: inventory.name}
    - {name: missing, def: returned.status.unavailableReplicas}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: counted
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  downsync:
    - resources: [deployments]
      namespaces: [default]
      objectNames: [counted]
      statusCollectors: [by-health, short]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: counted
  namespace: default
spec:
  replicas: 3
  selector:
    matchLabels: {run: counted}
  template:
    metadata:
      labels: {run: counted}
    spec:
      containers:
        - name: web
          image: nginx:1.28
