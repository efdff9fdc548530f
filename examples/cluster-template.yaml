# New clusters from one template: Cluster API objects, delivered to the hub's own cluster, where the providers run.
# Add your infrastructure provider's objects, and refer to them. See docs/enrolment.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: api-server, namespace: spokesync-system}
data:
  authentication: |
    apiVersion: apiserver.config.k8s.io/v1beta1
    kind: AuthenticationConfiguration
    jwt:
      - issuer: {url: https://login.example.com, audiences: [kubernetes]}
        claimMappings: {username: {claim: email, prefix: ""}}
  audit: |
    apiVersion: audit.k8s.io/v1
    kind: Policy
    rules: [{level: Metadata}]
---
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: cluster-1.0.0, namespace: spokesync-system}
spec:
  family: cluster
  version: 1.0.0
  requiredAPIs: [cluster.x-k8s.io/v1beta1/Cluster, ipam.cluster.x-k8s.io/v1beta1/IPAddressClaim]
  values: {env: test, version: v1.34.3}
  stages:
    - jinja:
        inline: |
          apiVersion: ipam.cluster.x-k8s.io/v1beta1
          kind: IPAddressClaim
          metadata: {name: {{ component.name | tojson }}}
          spec:
            poolRef: {apiGroup: ipam.cluster.x-k8s.io, kind: GlobalInClusterIPPool, name: control-planes}
    - name: claim
      get:
        apiVersion: ipam.cluster.x-k8s.io/v1beta1
        kind: IPAddressClaim
        name: "{{ component.name }}"
        fields: {name: status.addressRef.name}
    - name: address
      get:
        apiVersion: ipam.cluster.x-k8s.io/v1beta1
        kind: IPAddress
        name: "{{ outputs.claim.name }}"
        fields: {ip: spec.address}
    - name: settings
      get:
        from: Hub
        apiVersion: v1
        kind: ConfigMap
        name: api-server
        fields: {authentication: data.authentication, audit: data.audit}
    - jinja:
        inline: |
          apiVersion: cluster.x-k8s.io/v1beta1
          kind: Cluster
          metadata:
            name: {{ component.name | tojson }}
            labels: {env: {{ values.env | tojson }}}
            annotations: {spokesync.io/enroll: "true"}
          spec:
            controlPlaneEndpoint: {host: {{ outputs.address.ip | tojson }}, port: 6443}
            controlPlaneRef:
              apiVersion: controlplane.cluster.x-k8s.io/v1beta1
              kind: KubeadmControlPlane
              name: {{ component.name | tojson }}
          ---
          apiVersion: controlplane.cluster.x-k8s.io/v1beta1
          kind: KubeadmControlPlane
          metadata: {name: {{ component.name | tojson }}}
          spec:
            version: {{ values.version | tojson }}
            kubeadmConfigSpec:
              files:
                - {path: /etc/kubernetes/extra/authentication.yaml, content: {{ outputs.settings.authentication | tojson }}}
                - {path: /etc/kubernetes/extra/audit.yaml, content: {{ outputs.settings.audit | tojson }}}
              clusterConfiguration:
                apiServer:
                  extraArgs:
                    authentication-config: /etc/kubernetes/extra/authentication.yaml
                    audit-policy-file: /etc/kubernetes/extra/audit.yaml
                    audit-log-path: "-"
                  extraVolumes: [{name: extra, hostPath: /etc/kubernetes/extra, mountPath: /etc/kubernetes/extra}]
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: lima, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {spokesync.io/hub: "true"}}]
  components:
    - name: lima
      packageRef: {name: cluster-1.0.0}
      targetNamespace: spokesync-system
      timeout: 30m
      values: {env: prod}
