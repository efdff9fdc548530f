# Which API server holds the policies and the objects to deliver:
#   host        this cluster's. A Deployment that you put there also runs there
#   kubeconfig  another, such as kcp or a vcluster
#   store       one that this chart runs, with no workload controllers
mode: host

kubeconfig:
  # A Secret in this namespace, with the kubeconfig under the key `kubeconfig`.
  existingSecret: ""

store:
  registry: registry.k8s.io
  kubernetesVersion: v1.34.3
  etcdVersion: 3.6.4-0
  # Of the stored Services. Those that name an IP of their own need it to be in here.
  serviceCIDR: 10.96.0.0/12
  # The default StorageClass if empty. Neither this nor the size can be changed by an upgrade.
  storageClass: ""
  size: 8Gi
  # etcd refuses writes beyond this. Keep it at half of `size`, which leaves room to defragment.
  quotaGiB: 4
  service:
    type: ClusterIP
    port: 6443
    annotations: {}
  resources:
    etcd:
      requests: {cpu: 50m, memory: 128Mi}
    apiServer:
      requests: {cpu: 100m, memory: 384Mi}
    controllers:
      requests: {cpu: 10m, memory: 96Mi}

image:
  repository: spokesync
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# Where agents connect. Whatever stands before it must pass TCP through.
service:
  type: ClusterIP
  port: 7443
  annotations: {}

rbac:
  # In mode host: what the hub may deliver. It needs patch only where status comes back, and on Facades' kinds
  # and their /status.
  rules:
    - {apiGroups: ["*"], resources: ["*"], verbs: [get, list, watch, patch]}

deletionBrake: 200
certLifetime: 720h
# Loopback and link-local networks that tenants may reach all the same, as CIDRs.
tenantSourceAllow: []
logFormat: json
# "[::]" on a cluster without IPv4.
bindAddress: 0.0.0.0
env: []

# Enough for 1,000 clusters. For 10,000, request a core and 1Gi.
resources:
  requests: {cpu: 100m, memory: 128Mi}
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: []

monitoring:
  # A ServiceMonitor and a PrometheusRule for the Prometheus Operator, and a ConfigMap with a dashboard
  # for Grafana's sidecar.
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
