# A region is a cluster label. Each has its own settings, and its own turn in a rollout.
apiVersion: v1
kind: ConfigMap
metadata: {name: region-eu, namespace: spokesync-system}
data: {mirror: mirror.eu.example.com}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: region-us, namespace: spokesync-system}
data: {mirror: mirror.us.example.com}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: regions, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchExpressions: [{key: region, operator: Exists}]}]
  rollout:
    steps: [{name: eu, clusterSelectors: [{matchLabels: {region: eu}}]}]
  components:
    - name: mirror
      targetNamespace: kube-system
      valuesFrom: [{kind: ConfigMap, name: "region-{{ cluster.labels.region }}", key: "*"}]
      stages:
        - substitute: true
          manifests:
            inline: |
              apiVersion: v1
              kind: ConfigMap
              metadata: {name: mirror}
              data: {host: "${mirror}"}
