# A platform team offers the kind Website, and lets team-a use it on the production clusters.
# examples/tenant.yaml is the team's side. See docs/start/platform.md.
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: website-1.0.0, namespace: spokesync-system}
spec:
  family: website
  version: 1.0.0
  stages:
    - jinja:
        inline: |
          apiVersion: v1
          kind: Service
          metadata: {name: {{ component.name | tojson }}}
          spec: {ports: [{port: {{ values.port }}}]}
    - name: service
      get: {apiVersion: v1, kind: Service, name: "{{ component.name }}", fields: {ip: spec.clusterIP}}
    - jinja:
        inline: |
          apiVersion: v1
          kind: ConfigMap
          metadata: {name: {{ component.name | tojson }}}
          data:
            title: {{ values.title | tojson }}
            address: "{{ outputs.service.ip }}:{{ values.port }}"
---
apiVersion: spokesync.io/v1alpha1
kind: Facade
metadata: {name: websites.platform.example.com}
spec:
  group: platform.example.com
  names: {kind: Website, plural: websites}
  simpleSchema:
    spec:
      title: string | required=true maxLength=80
      port: integer | default=80 minimum=1 maximum=65535
    status:
      ip: string
  packageRef: {name: website-1.0.0}
  delivery:
    clusterSelectors: [{}]
  statusFrom: {ip: outputs.service.ip}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-a}
---
apiVersion: spokesync.io/v1alpha1
kind: TenantGrant
metadata: {name: team-a}
spec:
  namespaceSelectors: [{matchLabels: {kubernetes.io/metadata.name: team-a}}]
  clusterSelectors: [{matchLabels: {env: prod}}]
---
# What the team may do on those clusters.
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: team-a, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  components:
    - name: rights
      targetNamespace: team-a
      stages:
        - manifests:
            inline: |
              apiVersion: rbac.authorization.k8s.io/v1
              kind: Role
              metadata: {name: tenant}
              rules: [{apiGroups: [""], resources: [services, configmaps], verbs: ["*"]}]
              ---
              apiVersion: rbac.authorization.k8s.io/v1
              kind: RoleBinding
              metadata: {name: tenant}
              roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenant}
              subjects: [{kind: ServiceAccount, name: spokesync-tenant, namespace: team-a}]
