rule_files: [../../deploy/charts/spokesync-hub/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a standby is no leader
    interval: 1m
    input_series:
      - {series: 'spokesync_hub_leading{instance="a"}', values: 1 1 1 0 0 0 0}
      - {series: 'spokesync_hub_leading{instance="b"}', values: 0x6}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="SpokesyncHubDown"}', value: 1}]

  - name: a cluster that is away is not also behind, and its alert outlasts a takeover
    interval: 1m
    input_series:
      - {series: 'spokesync_hub_leading', values: 1x20}
      - {series: 'spokesync_cluster_connected{instance="a", cluster="oslo"}', values: 0x5 stale}
      - {series: 'spokesync_cluster_connected{instance="b", cluster="oslo"}', values: _x6 0x14}
      - {series: 'spokesync_cluster_units_behind{instance="b", cluster="oslo"}', values: 1x20}
      - {series: 'spokesync_cluster_connected{instance="b", cluster="lima"}', values: 1x20}
      - {series: 'spokesync_cluster_units_behind{instance="b", cluster="lima"}', values: 2x20}
      - {series: 'spokesync_cluster_connected{instance="b", cluster="pune"}', values: 1x20}
      - {series: 'spokesync_cluster_units_behind{instance="b", cluster="pune"}', values: 1x10 0 1x8}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m}
      - expr: count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SpokesyncClusterDisconnected", cluster="oslo"}', value: 1}
          - {labels: '{alertname="SpokesyncClusterBehind", cluster="lima"}', value: 1}

  - name: held deletions are named with their count
    interval: 1m
    input_series:
      - {series: 'spokesync_cluster_held_deletions{cluster="oslo"}', values: 0 412x3}
      - {series: 'spokesync_cluster_held_deletions{cluster="lima"}', values: 0x4}
    alert_rule_test:
      - alertname: SpokesyncDeletionsHeld
        eval_time: 2m
        exp_alerts:
          - exp_labels: {cluster: oslo, severity: critical}
            exp_annotations: {summary: "oslo would lose 412 objects. Restore what selected them, or run spokesync confirm."}

  - name: each lasting fault fires, and its harmless twin does not
    interval: 1m
    input_series:
      - {series: 'spokesync_hub_leading', values: 1x70}
      - {series: 'spokesync_hub_bindings{state="unsynced"}', values: 0x30 1x39}
      - {series: 'spokesync_hub_bindings{state="ready"}', values: 5x70}
      - {series: 'spokesync_cluster_certificate_expiry_timestamp_seconds{cluster="oslo"}', values: 345600x70}
      - {series: 'spokesync_cluster_certificate_expiry_timestamp_seconds{cluster="lima"}', values: 864000x70}
      - {series: 'spokesync_api_requests_total{job="failing", code="none"}', values: 0+10x70}
      - {series: 'spokesync_api_requests_total{job="failing", code="200"}', values: 0+20x70}
      - {series: 'spokesync_api_requests_total{job="racing", code="409"}', values: 0+20x70}
      - {series: 'spokesync_agent_operations_total{instance="fighting", result="repaired"}', values: 0+1x70}
      - {series: 'spokesync_agent_operations_total{instance="once", result="repaired"}', values: 0x40 50x29}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="SpokesyncPolicyNotSynced"}', eval_time: 30m}
      - expr: count by (alertname, cluster, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="SpokesyncPolicyNotSynced"}', value: 1}
          - {labels: '{alertname="SpokesyncCertificateExpiring", cluster="oslo"}', value: 1}
          - {labels: '{alertname="SpokesyncAPIErrors", job="failing"}', value: 1}
          - {labels: '{alertname="SpokesyncConstantDrift", instance="fighting"}', value: 1}

  - name: only a lasting failure of a Source or a Delivery counts
    interval: 1m
    input_series:
      - {series: 'spokesync_hub_leading', values: 1x20}
      - {series: 'spokesync_hub_sources{state="failing"}', values: 1x20}
      - {series: 'spokesync_hub_deliveries{state="NonCompliant"}', values: 1x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 14m}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SpokesyncSourceFailing"}', value: 1}
          - {labels: '{alertname="SpokesyncDeliveryFailing"}', value: 1}

  - name: a rollout that has failed fires, and one that is paused does not
    interval: 1m
    input_series:
      - {series: 'spokesync_hub_rollouts{state="Halted"}', values: 0 1x3}
      - {series: 'spokesync_hub_rollouts{state="RolledBack"}', values: 0x4}
      - {series: 'spokesync_hub_rollouts{state="Paused"}', values: 1x4}
    alert_rule_test:
      - alertname: SpokesyncRolloutHalted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {state: Halted, severity: warning}
            exp_annotations: {summary: "A rollout is Halted, as its revision has failed on some cluster. Run spokesync status."}

  - name: an approval that waits names its owner
    interval: 1m
    input_series:
      - {series: 'spokesync_owner_state{kind="Delivery", owner_namespace="a", name="shop", state="AwaitingApproval"}', values: 1x1450}
      - {series: 'spokesync_owner_state{kind="Delivery", owner_namespace="a", name="blog", state="Delivered"}', values: 1x1450}
    alert_rule_test:
      - alertname: SpokesyncApprovalWaiting
        eval_time: 1445m
        exp_alerts:
          - exp_labels: {kind: Delivery, owner_namespace: a, name: shop, severity: info}
            exp_annotations: {summary: Delivery shop has waited a day for spokesync rollout approve.}
