# One login on the hub, copied to each cluster, and to a team's namespace on the hub. Change the Secret, and the copies follow.
apiVersion: v1
kind: Secret
metadata: {name: cloud, namespace: spokesync-system}
stringData: {token: change-me}
---
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: copy-1.0.0, namespace: spokesync-system}
spec:
  family: copy
  version: 1.0.0
  description: Copies the Secret that has the component's name.
  stages:
    - name: original
      get: {from: Hub, apiVersion: v1, kind: Secret, name: "{{ component.name }}", fields: {data: data}}
    - jinja:
        inline: |
          apiVersion: v1
          kind: Secret
          metadata: {name: {{ component.name | tojson }}}
          data: {{ outputs.original.data | tojson }}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: credentials, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  components: [{name: cloud, packageRef: {name: copy-1.0.0}, targetNamespace: kube-system}]
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: team-a-credentials, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {spokesync.io/hub: "true"}}]
  components: [{name: cloud, packageRef: {name: copy-1.0.0}, targetNamespace: team-a}]
