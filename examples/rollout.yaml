# A change to the shop goes to the test clusters first, and then to a quarter of production at a time.
# Where it is not healthy within ten minutes, all that have it go back. See docs/tasks/rollouts.md.
apiVersion: control.kubestellar.io/v1alpha1
kind: BindingPolicy
metadata:
  name: staged
spec:
  clusterSelectors:
    - matchExpressions: [{key: env, operator: In, values: [test, prod]}]
  downsync:
    - objectSelectors:
        - matchLabels: {app: staged}
  rollout:
    steps:
      - name: canary
        clusterSelectors:
          - matchLabels: {env: test}
    maxUnavailable: 25%
    minReadyDuration: 1m
    progressDeadline: 10m
    onFailure: Rollback
    windows:
      - clusterSelectors:
          - matchLabels: {site: store}
        schedule: 0 1 * * MON-FRI
        duration: 3h
        timeZone: Europe/Oslo
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: prices
  namespace: default
  labels: {app: staged}
data:
  discount: "10"
