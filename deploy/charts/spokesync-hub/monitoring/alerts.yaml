# Only the leading hub has the series about the fleet. `max by` lets an alert outlast a takeover.
groups:
  - name: spokesync
    rules:
      - alert: SpokesyncHubDown
        expr: absent(spokesync_hub_leading == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No spokesync hub leads, so no change is delivered. Clusters keep what they have.
      - alert: SpokesyncDeletionsHeld
        expr: max by (cluster) (spokesync_cluster_held_deletions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} would lose {{ $value }} objects. Restore what selected them, or run spokesync confirm."
      - alert: SpokesyncClusterDisconnected
        expr: max by (cluster) (spokesync_cluster_connected) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} has no stream open to the hub. Its agent's log says why."
      - alert: SpokesyncClusterBehind
        expr: max by (cluster) (spokesync_cluster_units_behind and spokesync_cluster_connected == 1) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} is connected, and has not confirmed all that it should have. Run spokesync status."
      - alert: SpokesyncPolicyNotSynced
        expr: max(spokesync_hub_bindings{state="unsynced"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub cannot resolve some policy in full. Run spokesync status.
      - alert: SpokesyncSourceFailing
        expr: max(spokesync_hub_sources{state="failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Source cannot be fetched, so clusters stay on an older revision. Run spokesync status.
      - alert: SpokesyncDeliveryFailing
        expr: max(spokesync_hub_deliveries{state="NonCompliant"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Delivery has failed on or for some cluster. Run spokesync status.
      - alert: SpokesyncRolloutHalted
        expr: max by (state) (spokesync_hub_rollouts{state=~"Halted|RolledBack"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A rollout is {{ $labels.state }}, as its revision has failed on some cluster. Run spokesync status."
      - alert: SpokesyncApprovalWaiting
        expr: max by (kind, owner_namespace, name) (spokesync_owner_state{state="AwaitingApproval"}) > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} has waited a day for spokesync rollout approve."
      # A certificate is renewed with a third of its life left, which is ten days by default.
      - alert: SpokesyncCertificateExpiring
        expr: max by (cluster) (spokesync_cluster_certificate_expiry_timestamp_seconds) - time() < 5 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.cluster }} has not been renewed, and ends within five days."
      - alert: SpokesyncAPIErrors
        expr: >-
          sum by (job) (rate(spokesync_api_requests_total{code=~"5..|429|401|none"}[5m]))
          / sum by (job) (rate(spokesync_api_requests_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the calls of {{ $labels.job }} to its API server fail."
      - alert: SpokesyncConstantDrift
        expr: sum by (instance) (increase(spokesync_agent_operations_total{result="repaired"}[15m])) > 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Something keeps changing what the agent {{ $labels.instance }} delivers. Its log names the objects."
