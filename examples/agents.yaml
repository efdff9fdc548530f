# Upgrades the agents that you have installed by hand: change image.tag and the Source's tag together.
# See docs/tasks/upgrade.md, also for the agents of enrolled clusters.
apiVersion: spokesync.io/v1alpha1
kind: Source
metadata: {name: spokesync, namespace: spokesync-system}
spec:
  git:
    url: https://git.example.com/spokesync
    ref: {tag: v0.2.0}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: agents, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchExpressions: [{key: spokesync.io/owner-namespace, operator: DoesNotExist}]}]
  # An agent that removed itself could never be given back. These two rule that out.
  deletionPolicy: Orphan
  components:
    - name: spokesync-agent
      prune: false
      targetNamespace: spokesync-system
      stages:
        - sourceRef: {name: spokesync}
          helm: {chart: deploy/charts/spokesync-agent}
      valuesTemplate: "cluster: {{ cluster.name | tojson }}"
      values:
        hub: hub.example.com:7443
        # The one that `helm install` made, so that no token passes through here.
        existingSecret: spokesync-agent-token
        image: {repository: registry.example.com/spokesync-agent, tag: 0.2.0}
