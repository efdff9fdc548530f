# One login on the hub, copied to each cluster. Change the Secret, and the copies follow.
apiVersion: v1
kind: Secret
metadata: {name: cloud, namespace: spokesync-system}
stringData: {token: change-me}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: credentials, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  components:
    - name: cloud
      targetNamespace: kube-system
      stages:
        - name: original
          get: {from: Hub, apiVersion: v1, kind: Secret, name: cloud, fields: {data: data}}
        - jinja:
            inline: |
              apiVersion: v1
              kind: Secret
              metadata: {name: cloud}
              data: {{ outputs.original.data | tojson }}
