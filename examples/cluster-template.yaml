# New clusters from one template: a Package of Cluster API objects (v1beta2) for its Docker provider, delivered to the
# hub's own cluster, where the providers run. See docs/tasks/new-clusters.md.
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
metadata: {name: cluster-2.0.0, namespace: spokesync-system}
spec:
  family: cluster
  version: 2.0.0
  requiredAPIs:
    - cluster.x-k8s.io/v1beta2/Cluster
    - controlplane.cluster.x-k8s.io/v1beta2/KubeadmControlPlane
    - infrastructure.cluster.x-k8s.io/v1beta2/DevCluster
  values: {env: test, version: v1.34.3, controlPlanes: 1, workers: 1}
  readiness:
    - target: {group: cluster.x-k8s.io, kind: Cluster}
      readyIf: status.conditions.exists(c, c.type == 'Available' && c.status == 'True')
    # The Cluster speaks for its parts, which do nothing before it exists.
    - target: {group: ".*cluster.x-k8s.io"}
      readyIf: "true"
  stages:
    - name: settings
      get:
        from: Hub
        apiVersion: v1
        kind: ConfigMap
        name: api-server
        fields: {authentication: data.authentication, audit: data.audit}
    - name: parts
      jinja:
        inline: |
          apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
          kind: DevCluster
          metadata: {name: {{ component.name | tojson }}}
          spec:
            backend: {docker: {}}
          ---
          apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
          kind: DevMachineTemplate
          metadata: {name: {{ component.name | tojson }}}
          spec:
            template:
              spec:
                backend: {docker: {}}
          ---
          apiVersion: controlplane.cluster.x-k8s.io/v1beta2
          kind: KubeadmControlPlane
          metadata: {name: {{ component.name | tojson }}}
          spec:
            version: {{ values.version | tojson }}
            replicas: {{ values.controlPlanes | tojson }}
            machineTemplate:
              spec:
                infrastructureRef:
                  apiGroup: infrastructure.cluster.x-k8s.io
                  kind: DevMachineTemplate
                  name: {{ component.name | tojson }}
            kubeadmConfigSpec:
              files:
                - {path: /etc/kubernetes/extra/authentication.yaml, content: {{ outputs.settings.authentication | tojson }}}
                - {path: /etc/kubernetes/extra/audit.yaml, content: {{ outputs.settings.audit | tojson }}}
              clusterConfiguration:
                apiServer:
                  # Docker Desktop offers the API server on the host's loopback address.
                  certSANs: [localhost, 127.0.0.1]
                  extraArgs:
                    - {name: authentication-config, value: /etc/kubernetes/extra/authentication.yaml}
                    - {name: audit-policy-file, value: /etc/kubernetes/extra/audit.yaml}
                    - {name: audit-log-path, value: "-"}
                  extraVolumes:
                    - {name: extra, hostPath: /etc/kubernetes/extra, mountPath: /etc/kubernetes/extra, readOnly: true}
          ---
          apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
          kind: KubeadmConfigTemplate
          metadata: {name: {{ component.name | tojson }}}
          spec:
            template:
              spec:
                joinConfiguration:
                  nodeRegistration:
                    kubeletExtraArgs: [{name: node-labels, value: role=worker}]
          ---
          apiVersion: cluster.x-k8s.io/v1beta2
          kind: MachineDeployment
          metadata: {name: {{ component.name | tojson }}}
          spec:
            clusterName: {{ component.name | tojson }}
            replicas: {{ values.workers | tojson }}
            selector:
              matchLabels: {cluster.x-k8s.io/cluster-name: {{ component.name | tojson }}}
            template:
              metadata:
                labels: {cluster.x-k8s.io/cluster-name: {{ component.name | tojson }}}
              spec:
                clusterName: {{ component.name | tojson }}
                version: {{ values.version | tojson }}
                bootstrap:
                  configRef:
                    apiGroup: bootstrap.cluster.x-k8s.io
                    kind: KubeadmConfigTemplate
                    name: {{ component.name | tojson }}
                infrastructureRef:
                  apiGroup: infrastructure.cluster.x-k8s.io
                  kind: DevMachineTemplate
                  name: {{ component.name | tojson }}
    # Stages are removed in reverse. So the Cluster is deleted first, and Cluster API takes its parts down in order.
    - name: cluster
      jinja:
        inline: |
          apiVersion: cluster.x-k8s.io/v1beta2
          kind: Cluster
          metadata:
            name: {{ component.name | tojson }}
            labels: {env: {{ values.env | tojson }}}
            annotations: {spokesync.io/enroll: "true"}
          spec:
            clusterNetwork:
              pods: {cidrBlocks: [10.244.0.0/16]}
              services: {cidrBlocks: [10.128.0.0/12]}
            controlPlaneRef:
              apiGroup: controlplane.cluster.x-k8s.io
              kind: KubeadmControlPlane
              name: {{ component.name | tojson }}
            infrastructureRef:
              apiGroup: infrastructure.cluster.x-k8s.io
              kind: DevCluster
              name: {{ component.name | tojson }}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: lima, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {spokesync.io/hub: "true"}}]
  components:
    - name: lima
      packageRef: {name: cluster-2.0.0}
      targetNamespace: spokesync-system
      timeout: 30m
      values: {env: prod}
