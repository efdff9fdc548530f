# This cluster's name on the hub.
cluster: ""
# Use the node's name instead. Only for clusters of one node, as from one disk image.
clusterFromNodeName: false
# HOST:PORT, or several with commas.
hub: ""
# From `spokesync token create`. Needed only to join.
token: ""
# A Secret that has it under the key `token`, instead.
existingSecret: ""

# Run on the node's own network, and also on a node that is not ready. The agent then starts on a cluster that has no
# network plugin yet, and can deliver one. The namespace must allow that: the Pod Security level must be `privileged`.
hostNetwork: false
# The HOST:PORT of this cluster's API server, for a cluster that has no kube-proxy yet. If it is empty, the agent uses the
# Service `kubernetes`.
apiServer: ""

image:
  # The image with nothing but the agent, or the one with all programs.
  repository: spokesync
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

rbac:
  # What the agent may deliver. For each kind it needs get, list, watch, create, patch and delete.
  # To show pods and their logs, it needs to read pods, pods/log, replicasets and events.
  # For tenants it needs impersonate on serviceaccounts.
  rules:
    - {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}

# The most that anyone can see of this cluster with `spokesync get`, `logs` and the like. No level shows a Secret's values.
#   "off"     nothing
#   managed   what spokesync has delivered, its descendants, and their Events and logs
#   read      all that the agent may read
access: managed

# The most objects that are written at a time.
concurrency: 16
logFormat: json
# "[::]" on a cluster without IPv4.
bindAddress: 0.0.0.0
# The port of the metrics and the probes. If it is 0, that is 9091, or 19091 with hostNetwork, where Calico takes 9091.
metricsPort: 0
# Such as HTTPS_PROXY and NO_PROXY.
env: []

# The leader takes about 26 MiB with 1,000 small objects, and more with the CRDs of large charts. It holds all that it
# delivers, so there is no limit that suits every cluster.
resources:
  requests: {cpu: 10m, memory: 64Mi}
# The pods' user and group ID. With "assigned" they name none, and the platform must assign one. "auto" is "assigned"
# on OpenShift, and 65532 elsewhere.
runAsUser: auto
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

monitoring:
  # A PodMonitor, for the Prometheus Operator.
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
