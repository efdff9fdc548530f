# Which API server holds the policies and the objects to deliver. A new install must choose. If it is empty, an upgrade
# keeps the mode that is running.
#   store       one that this chart runs, with no workload controllers. This is the usual choice
#   host        this cluster's. A Deployment that you put there for delivery also runs there
#   kubeconfig  another, such as kcp or a vcluster
mode: ""

kubeconfig:
  # A Secret in this namespace, with the kubeconfig under the key `kubeconfig`.
  existingSecret: ""

store:
  registry: registry.k8s.io
  kubernetesVersion: v1.34.3
  etcdVersion: 3.6.4-0
  # The address range of the Services in the store. A Service that names its own IP needs that IP to be in the range.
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
  # The networks that a load balancer lets in. All, if empty.
  loadBalancerSourceRanges: []

# Where git servers and registries send push webhooks. The port speaks plain HTTP, so put an Ingress with TLS before it.
webhook:
  enabled: false
  service:
    type: ClusterIP
    port: 80
    annotations: {}

# The web console. The port speaks plain HTTP, so reach it through an Ingress with TLS, or with `kubectl port-forward`.
console:
  enabled: false
  # Where users reach it, such as https://fleet.example.com. The Ingress takes its host from this.
  url: ""
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  ingress:
    enabled: false
    className: ""
    annotations: {}
    # The Secret with the certificate for an https URL. The controller's own certificate, if empty.
    tlsSecret: ""
  # Single sign-on. Register the URL, followed by /sign-in/callback, as the client's redirect URI.
  oidc:
    issuer: ""
    clientID: ""
    # A Secret in this namespace, with the key `clientSecret`, and `ca.crt` if the provider has a private CA.
    existingSecret: ""
    scopes: [email, profile]
    usernameClaim: email
    usernamePrefix: "oidc:"
    groupsClaim: groups
    groupsPrefix: "oidc:"

rbac:
  # In mode host: what the hub may deliver. It needs patch only where status comes back, and on Facades' kinds
  # and their /status. After `spokesync bootstrap`, it needs all verbs on the kinds that the repository has for the hub.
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

# The size of the volume for what is fetched from Sources. The kubelet evicts a pod that uses more.
artifactsSizeLimit: 10Gi

# Enough for 1,000 clusters with 100 policies or Deliveries each, and for four renders of a large chart at a time. For
# 10,000 clusters with 25 each, request a core and 2Gi.
resources:
  requests: {cpu: 100m, memory: 1Gi}
# The pods' user and group ID. With "assigned" they name none, and the platform must assign one. "auto" is "assigned"
# on OpenShift, and 65532 elsewhere.
runAsUser: auto
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: []

monitoring:
  # A ServiceMonitor and a PrometheusRule for the Prometheus Operator, and a ConfigMap with a dashboard
  # for Grafana's sidecar.
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
