# Takes over what Flux applied from apps/web, and what `helm install cache charts/cache` did.
# docs/tasks/from-flux.md has the steps.
apiVersion: spokesync.io/v1alpha1
kind: Source
metadata: {name: fleet, namespace: spokesync-system}
spec:
  git:
    url: https://git.example.com/fleet
---
apiVersion: spokesync.io/v1alpha1
kind: Delivery
metadata: {name: takeover, namespace: spokesync-system}
spec:
  clusterSelectors:
    - matchLabels: {env: prod}
  components:
    - name: web
      targetNamespace: default
      stages:
        - sourceRef: {name: fleet}
          kustomize: {path: apps/web}
    - name: cache
      targetNamespace: default
      stages:
        - sourceRef: {name: fleet}
          helm: {chart: charts/cache, releaseName: cache}
