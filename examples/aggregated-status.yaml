# The hub's Deployment and Job show the worst of what their clusters report.
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: fleet
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  downsync:
    - resources: [deployments, jobs]
      namespaces: [default]
      objectNames: [api, migrate]
      wantMultiWECReportedState: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
  namespace: default
spec:
  replicas: 1
  selector:
    matchLabels: {run: api}
  template:
    metadata:
      labels: {run: api}
    spec:
      containers:
        - name: web
          image: nginx:1.28
---
apiVersion: batch/v1
kind: Job
metadata:
  name: migrate
  namespace: default
spec:
  # Only on the hub: clusters get it without this field.
  suspend: true
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: migrate
          image: busybox:1.37
          command: [echo, done]
