# The hub upgrades itself, through an agent on its own cluster. It uses the Source of examples/agents.yaml.
# It is for a hub in mode host, whose API server is that of the cluster that it runs on.
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: hub, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {spokesync.io/hub: "true"}}]
  deletionPolicy: Orphan
  components:
    - name: spokesync-hub
      prune: false
      targetNamespace: spokesync-system
      stages:
        - sourceRef: {name: spokesync}
          helm: {chart: deploy/charts/spokesync-hub}
      values:
        mode: host
        image: {repository: registry.example.com/spokesync, tag: 0.2.0}
