{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: team}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: adopted, namespace: shop}, data: {key: ours, hubOnly: x}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: notice, namespace: default}, data: {key: notice}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
  namespace: shop
  annotations: {control.kubestellar.io/expand-templates: "true"}
data: {key: "{{ .clusterName }}"}
---
{apiVersion: v1, kind: Service, metadata: {name: web, namespace: shop}, spec: {ports: [{port: 80}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: once, namespace: shop}
spec:
  suspend: true
  ttlSecondsAfterFinished: 1
  template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: CustomTransform
metadata: {name: lean}
spec: {apiGroup: "", resource: configmaps, remove: [$.data.hubOnly]}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: StatusCollector
metadata: {name: counted}
spec: {combinedFields: [{name: clusters, type: COUNT}]}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata: {name: shop}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  downsync:
    - {resources: [configmaps, jobs], namespaces: [shop]}
    - {resources: [services], namespaces: [shop], statusCollectors: [counted]}
---
apiVersion: control.kubestellar.io/v1alpha1
kind: Binding
metadata: {name: notice}
spec:
  destinations: [{clusterId: oslo}]
  workload:
    namespaceScope: [{group: "", version: v1, resource: configmaps, namespace: default, name: notice, resourceVersion: ""}]
---
apiVersion: spokesync.io/v1alpha1
kind: Source
metadata: {name: git, namespace: spokesync-system}
spec: {git: {url: "http://git.invalid/repo"}, insecure: true}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: chart, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  components:
    - {name: db, targetNamespace: shop, stages: [{sourceRef: {name: git}, helm: {chart: chart}}]}
    - name: app
      targetNamespace: shop
      dependsOn: [db]
      stages:
        - {sourceRef: {name: git}, manifests: {path: plain}}
        - {sourceRef: {name: git}, kustomize: {path: overlay}}
---
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: box-1.0.0, namespace: spokesync-system}
spec:
  family: box
  version: 1.0.0
  values: {size: 1}
  stages: [{sourceRef: {name: git}, jinja: {path: box/box.yaml.j2}}]
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: packaged, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  deletionPolicy: Orphan
  components: [{name: packaged, targetNamespace: shop, packageRef: {name: box-1.0.0}}]
---
apiVersion: spokesync.io/v1alpha1
kind: Facade
metadata: {name: boxes.example.org}
spec:
  group: example.org
  version: v1alpha1
  names: {kind: Box, plural: boxes}
  simpleSchema: {spec: {size: integer}}
  packageRef: {name: box-1.0.0}
  delivery: {clusterSelectors: [{matchLabels: {env: prod}}]}
  component: {targetNamespace: shop}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: staged, namespace: spokesync-system}, data: {key: good}}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: staged, namespace: spokesync-system}
spec:
  clusterSelectors: [{matchLabels: {env: prod}}]
  rollout: {progressDeadline: 150000h, onFailure: Rollback}
  components:
    - name: staged
      targetNamespace: shop
      valuesFrom: [{kind: ConfigMap, name: staged, key: "*"}]
      readiness: [{target: {kind: ConfigMap}, readyIf: "data.key != 'bad'"}]
      stages:
        - substitute: true
          manifests: {inline: "{apiVersion: v1, kind: ConfigMap, metadata: {name: staged}, data: {key: '${key}'}}"}
---
apiVersion: spokesync.io/v1alpha1
kind: TenantGrant
metadata: {name: team}
spec:
  namespaceSelectors: [{matchLabels: {kubernetes.io/metadata.name: team}}]
  clusterSelectors: [{matchLabels: {env: prod}}]
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: own, namespace: team}
spec:
  clusterSelectors: [{}]
  components:
    - name: own
      targetNamespace: shop
      stages: [{manifests: {inline: "{apiVersion: v1, kind: ConfigMap, metadata: {name: tenants}}"}}]
