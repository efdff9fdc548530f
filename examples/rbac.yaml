# Fleet-wide RBAC: who has which role, kept in one place and repaired on every cluster.
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: access-1.0.0, namespace: spokesync-system}
spec:
  family: access
  version: 1.0.0
  stages:
    - jinja:
        inline: |
          {% for role, groups in values.roles | items %}
          ---
          apiVersion: rbac.authorization.k8s.io/v1
          kind: ClusterRoleBinding
          metadata: {name: {{ ("fleet-" ~ role) | tojson }}}
          roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ role | tojson }}}
          subjects:
            {% for group in groups %}
            - {kind: Group, name: {{ group | tojson }}}
            {% endfor %}
          {% endfor %}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: access, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  components:
    - name: access
      packageRef: {name: access-1.0.0}
      values:
        roles:
          cluster-admin: [on-call]
          view: [developers, auditors]
