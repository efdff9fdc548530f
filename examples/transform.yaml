# Each cluster scales its Deployments itself, and gets no debug container.
apiVersion: control.kubestellar.io/v1alpha1
kind: CustomTransform
metadata:
  name: lean-deployments
spec:
  apiGroup: apps
  resource: deployments
  remove:
    - $.spec.replicas
    - $.spec.template.spec.containers[?@.name == 'debug']
---
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: lean
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  downsync:
    - resources: [deployments]
      namespaces: [default]
      objectNames: [lean]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lean
  namespace: default
spec:
  replicas: 3
  selector:
    matchLabels: {run: lean}
  template:
    metadata:
      labels: {run: lean}
    spec:
      containers:
        - name: web
          image: nginx:1.28
        - name: debug
          image: busybox:1.37
