# A shop on every production cluster, and a canary on the one test cluster.
# Apply this on the hub. The Namespace is selected by its label, like any other object.
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: shop
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  downsync:
    - objectSelectors:
        - matchLabels: {app: shop}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: shop-canary
spec:
  clusterSelectors:
    - matchLabels: {env: test}
  downsync:
    - resources: [namespaces]
      objectNames: [shop]
    - apiGroup: apps
      resources: [deployments]
      namespaces: [shop]
      objectNames: [canary]
      # It goes to one cluster, so its status there can be shown on the hub.
      wantSingletonReportedState: true
---
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {app: shop}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  namespace: shop
  labels: {app: shop}
data:
  greeting: hello
---
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: shop
  labels: {app: shop}
spec:
  selector: {run: web}
  ports:
    - port: 80
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: shop
  labels: {app: shop}
spec:
  replicas: 2
  selector:
    matchLabels: {run: web}
  template:
    metadata:
      labels: {run: web}
    spec:
      containers:
        - name: web
          image: nginx:1.28
          envFrom:
            - configMapRef: {name: settings}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: canary
  namespace: shop
spec:
  replicas: 1
  selector:
    matchLabels: {run: canary}
  template:
    metadata:
      labels: {run: canary}
    spec:
      containers:
        - name: web
          image: nginx:1.29
