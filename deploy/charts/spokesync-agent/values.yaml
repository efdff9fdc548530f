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

image:
  repository: spokesync
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

rbac:
  # What the agent may deliver. For each kind it needs get, list, watch, create, patch and delete.
  # For tenants it needs impersonate on serviceaccounts.
  rules:
    - {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}

# The most objects that are written at a time.
concurrency: 16
logFormat: json
# "[::]" on a cluster without IPv4.
bindAddress: 0.0.0.0
# Such as HTTPS_PROXY and NO_PROXY.
env: []

# The leader takes about 25 MiB with 1,000 small objects, and a standby less. It holds all that it
# delivers, so there is no limit that suits every cluster.
resources:
  requests: {cpu: 10m, memory: 32Mi}
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

monitoring:
  # A PodMonitor, for the Prometheus Operator.
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
