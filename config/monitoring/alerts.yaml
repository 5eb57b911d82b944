# Prometheus alert rules. The thresholds are starting points. See docs/monitoring.md.
groups:
  - name: kvgate
    interval: 5s
    rules:
      - alert: KvgateDown
        expr: up{job="kvgate"} == 0 or absent(up{job="kvgate"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Prometheus cannot reach {{ or $labels.instance "any kvgate" }}.'
          description: Check the process, and that admin.host is an address that Prometheus can reach.

      # A proxy whose upstream names do not resolve has no kvgate_upstream_up at all.
      - alert: KvgateNoReplica
        expr: |
          group by (job, instance) (kvgate_event_loop_lag_seconds)
          unless on (job, instance) kvgate_upstream_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no replica to send requests to."
          description: Its /ready gives the cause.

      - alert: KvgateReplicaDown
        expr: min by (job, upstream) (kvgate_upstream_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.upstream }} takes no requests."
          description: The status page gives its state and the cause.

      - alert: KvgateRequestsFailing
        expr: |
          sum by (job, model) (rate(kvgate_requests_total{outcome=~"upstream_error|upstream_timeout|upstream_unavailable|internal_error"}[5m]))
          / sum by (job, model) (rate(kvgate_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          description: The request log names the outcome and the replica.

      # Neither a tenant nor a model is known for these, so no other rule sees them.
      - alert: KvgateKeysRejected
        expr: |
          sum by (job) (rate(kvgate_requests_total{outcome="invalid_api_key"}[2m]))
          / sum by (job) (rate(kvgate_requests_total[2m])) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests have no valid key."
          description: Check that the callers' keys are among a tenant's api_keys, and have not expired.

      # The proxy has already waited to see whether it lasts, and leaves out waits that a tenant agreed to.
      - alert: KvgateOverloaded
        expr: |
          max by (job, tenant) (kvgate_oldest_wait_seconds and on (job, instance, tenant) kvgate_overloaded == 1)
        labels: {severity: warning}
        annotations:
          summary: 'The service is overloaded for {{ $labels.tenant }}, whose oldest request has waited {{ printf "%.0f" $value }} s in kvgate.'
          description: The status page says what is short. Add a replica, or give less important work a batch tenant or a quota.

      - alert: KvgateShedding
        expr: |
          sum by (job, model) (rate(kvgate_requests_total{outcome=~"queue_full|wait_too_long|queue_timeout"}[5m]))
          / sum by (job, model) (rate(kvgate_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} are refused for overload."
          description: The status page says what limits admission. Add a replica, or lower a quota.

      # A mean, since the prediction is zero whenever the queue empties for a moment.
      - alert: KvgateInteractiveWait
        expr: max by (job, model) (avg_over_time(kvgate_predicted_wait_seconds{priority="interactive"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Interactive requests for {{ $labels.model }} wait about {{ printf "%.1f" $value }} s.'
          description: The status page says what limits admission. Add a replica, or move a tenant to a lower priority.

      - alert: KvgateLongQueue
        expr: max by (job, model) (avg_over_time(kvgate_predicted_wait_seconds{priority="standard"}[5m])) > 15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The queue for {{ $labels.model }} is about {{ printf "%.0f" $value }} s long.'
          description: The status page says what limits admission. Add a replica, or give bulk work a batch tenant.

      - alert: KvgateTokenGapUnreachable
        expr: avg_over_time(kvgate_token_gap_unreachable[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} cannot give streams the gap between tokens that a tenant asks for."
          description: Chasing it costs throughput. Raise max_token_gap_ms, or add a replica.

      - alert: KvgateStaleReadings
        expr: kvgate_upstream_scrape_age_seconds > 30 and kvgate_upstream_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read the metrics of {{ $labels.upstream }}."
          description: It admits by its own ledger alone, and does not see other traffic to that replica.

      # The series is born at 1, which increase() does not see.
      - alert: KvgateCountMismatch
        expr: |
          increase(kvgate_count_mismatches_total[1h]) > 0
          or (kvgate_count_mismatches_total unless last_over_time(kvgate_count_mismatches_total[1h] offset 1h))
        labels: {severity: warning}
        annotations:
          summary: "kvgate and vLLM counted a prompt for {{ $labels.model }} differently."
          description: Give kvgate the tokenizer and chat template that vLLM uses. kvgate check compares them.

      - alert: KvgateStoreDown
        expr: kvgate_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the shared store."
          description: It goes on serving, but limits are not shared between proxies until the store is back.

      - alert: KvgateBudgetNearlySpent
        expr: max by (job, tenant, member, period) (1 - kvgate_budget_left_tokens / kvgate_budget_tokens) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.member }}{{ . }} of {{ end }}{{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its budget for the {{ $labels.period }}."
          description: Once it is spent, requests are refused until it is renewed. kvgate usage shows who used it.

      - alert: KvgateUsageNotSaved
        expr: kvgate_usage_saved == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot save usage."
          description: It goes on serving and keeps the usage in memory, which a restart would lose. Its stderr names the cause.

      - alert: KvgateReloadRefused
        expr: increase(kvgate_reloads_total{result="refused"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused new settings, and kept the old ones."
          description: Its stderr names the fault. A restart with that file may fail.

      - alert: KvgateShortOfCpu
        expr: avg_over_time(kvgate_event_loop_lag_seconds[5m]) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The event loop of {{ $labels.instance }} lags, which delays every stream."
          description: Give it a whole core, or add a proxy.

      - alert: KvgateLogLinesDropped
        expr: increase(kvgate_log_lines_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops lines of its request log."
          description: Whatever reads its stdout is too slow, or has stopped.
