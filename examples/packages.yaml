# Two versions of one building block, and a Delivery of the second. A cluster that has 1.x gets 2.0.0 at once;
# one that has anything older needs a Package on the way. See docs/tasks/packages.md.
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: greeter-1.4.0, namespace: spokesync-system}
spec:
  family: greeter
  version: 1.4.0
  values: {greeting: hello}
  stages:
    - jinja:
        inline: |
          apiVersion: v1
          kind: ConfigMap
          metadata: {name: greeter}
          data: {greeting: {{ values.greeting | tojson }}}
---
apiVersion: spokesync.io/v1alpha1
kind: Package
metadata: {name: greeter-2.0.0, namespace: spokesync-system}
spec:
  family: greeter
  version: 2.0.0
  upgradesFrom: 1.x
  kubernetesVersion: ">=1.29"
  requiredAPIs: [v1/ConfigMap]
  values: {greeting: hello, audience: world}
  stages:
    - jinja:
        inline: |
          apiVersion: v1
          kind: ConfigMap
          metadata: {name: greeter}
          data: {text: {{ (values.greeting ~ ", " ~ values.audience) | tojson }}}
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: greeter, namespace: spokesync-system}
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  components:
    - name: greeter
      packageRef: {name: greeter-2.0.0}
      targetNamespace: default
      values: {greeting: hei}
