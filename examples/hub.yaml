# The hub upgrades itself, through an agent on its own cluster. It uses the Source of examples/agents.yaml.
# For mode host only: the store's certificates come from `lookup`, which finds nothing here.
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
        image: {repository: registry.example.com/spokesync, tag: 0.1.0}
