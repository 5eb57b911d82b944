# For `promtool test rules`. Each case has a series that must fire its alert and one that must not.
rule_files: [../../config/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a proxy is down, but not for one missed scrape
    interval: 1m
    input_series:
      - {series: 'up{job="kvgate", instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="kvgate", instance="b"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="c"}', values: 0 0 0 0}
    alert_rule_test:
      - eval_time: 3m
        alertname: KvgateDown
        exp_alerts:
          - exp_labels: {severity: critical, job: kvgate, instance: a}
            exp_annotations:
              summary: Prometheus cannot reach a.
              description: &down Check the process, and that admin.host is an address that Prometheus can reach.

  - name: no proxy is found
    interval: 1m
    alert_rule_test:
      - eval_time: 3m
        alertname: KvgateDown
        exp_alerts:
          - exp_labels: {severity: critical, job: kvgate}
            exp_annotations: {summary: Prometheus cannot reach any kvgate., description: *down}

  - name: one proxy has a replica, one has lost them all and one has found none
    interval: 1m
    input_series:
      - {series: 'kvgate_event_loop_lag_seconds{instance="some"}', values: 0x10}
      - {series: 'kvgate_event_loop_lag_seconds{instance="lost"}', values: 0x10}
      - {series: 'kvgate_event_loop_lag_seconds{instance="none"}', values: 0x10}
      - {series: 'kvgate_upstream_up{instance="some", upstream="good"}', values: 1x10}
      - {series: 'kvgate_upstream_up{instance="some", upstream="bad"}', values: 0x10}
      - {series: 'kvgate_upstream_up{instance="lost", upstream="bad"}', values: 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, upstream, model) (ALERTS{alertstate="firing", alertname!="KvgateDown"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="KvgateNoReplica", instance="lost"}', value: 1}
          - {labels: '{alertname="KvgateNoReplica", instance="none"}', value: 1}
          - {labels: '{alertname="KvgateReplicaDown", upstream="bad"}', value: 1}

  - name: failures and shedding count, and a client's own mistakes do not
    interval: 1m
    input_series:
      - {series: 'kvgate_requests_total{model="failing", outcome="ok"}', values: 0+95x20}
      - {series: 'kvgate_requests_total{model="failing", outcome="upstream_error"}', values: 0+5x20}
      - {series: 'kvgate_requests_total{model="busy", outcome="ok"}', values: 0+90x20}
      - {series: 'kvgate_requests_total{model="busy", outcome="wait_too_long"}', values: 0+10x20}
      - {series: 'kvgate_requests_total{model="fine", outcome="ok"}', values: 0+50x20}
      - {series: 'kvgate_requests_total{model="fine", outcome="rate_limit_exceeded"}', values: 0+45x20}
      - {series: 'kvgate_requests_total{model="fine", outcome="queue_full"}', values: 0+4x20}
      - {series: 'kvgate_requests_total{model="fine", outcome="upstream_error"}', values: 0+1x20}
      - {series: 'kvgate_requests_total{model="idle", outcome="upstream_error"}', values: 7x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvgateRequestsFailing", model="failing"}', value: 1}
          - {labels: '{alertname="KvgateShedding", model="busy"}', value: 1}

  - name: overload is reported at once with its true wait, and a wait that was agreed is not
    interval: 1m
    input_series:
      - {series: 'kvgate_oldest_wait_seconds{tenant="chat", model="a"}', values: 0 99}
      - {series: 'kvgate_oldest_wait_seconds{tenant="chat", model="b"}', values: 0 0}
      - {series: 'kvgate_overloaded{tenant="chat"}', values: 0 1}
      - {series: 'kvgate_oldest_wait_seconds{tenant="batch", model="a"}', values: 300 360}
      - {series: 'kvgate_overloaded{tenant="batch"}', values: 0 0}
    alert_rule_test:
      - eval_time: 1m
        alertname: KvgateOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, tenant: chat}
            exp_annotations:
              summary: The service is overloaded for chat, whose oldest request has waited 99 s in kvgate.
              description: The status page says what is short. Add a replica, or give less important work a batch tenant or a quota.

  - name: most callers have a bad key, and a few strangers do not count
    interval: 1m
    input_series:
      - {series: 'kvgate_requests_total{job="most", outcome="invalid_api_key"}', values: 0+50x9}
      - {series: 'kvgate_requests_total{job="few", outcome="invalid_api_key"}', values: 0+5x9}
      - {series: 'kvgate_requests_total{job="few", outcome="ok"}', values: 0+50x9}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertstate="firing", alertname="KvgateKeysRejected"})
        eval_time: 5m
        exp_samples: [{labels: '{job="most"}', value: 1}]

  - name: interactive requests wait though the queue empties at times, and batch requests may wait
    interval: 1m
    input_series:
      - {series: 'kvgate_predicted_wait_seconds{model="slow", priority="interactive"}', values: 2 2 2 0 2 2 2 0 2 2 2 0 2}
      - {series: 'kvgate_predicted_wait_seconds{model="fine", priority="interactive"}', values: 0.5x12}
      - {series: 'kvgate_predicted_wait_seconds{model="fine", priority="batch"}', values: 300x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KvgateInteractiveWait", model="slow"}', value: 1}

  - name: a standard queue stays long, and a short one is no cause for alarm
    interval: 1m
    input_series:
      - {series: 'kvgate_predicted_wait_seconds{model="long", priority="standard"}', values: 25x12}
      - {series: 'kvgate_predicted_wait_seconds{model="short", priority="standard"}', values: 3x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KvgateLongQueue", model="long"}', value: 1}

  - name: a gap that is mostly out of reach is reported, and a passing miss is not
    interval: 1m
    input_series:
      - {series: 'kvgate_token_gap_unreachable{upstream="slow"}', values: 1x6 0 1x8}
      - {series: 'kvgate_token_gap_unreachable{upstream="fine"}', values: 0x11 1x3}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvgateTokenGapUnreachable", upstream="slow"}', value: 1}

  - name: readings are stale only for a replica in use
    interval: 1m
    input_series:
      - {series: 'kvgate_upstream_up{upstream="stale"}', values: 1x4}
      - {series: 'kvgate_upstream_up{upstream="fresh"}', values: 1x4}
      - {series: 'kvgate_upstream_up{upstream="down"}', values: 0x4}
      - {series: 'kvgate_upstream_scrape_age_seconds{upstream="stale"}', values: 0+60x4}
      - {series: 'kvgate_upstream_scrape_age_seconds{upstream="fresh"}', values: 1x4}
      - {series: 'kvgate_upstream_scrape_age_seconds{upstream="down"}', values: 0+60x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="KvgateStaleReadings", upstream="stale"}', value: 1}

  - name: the first mismatch and a later one are seen, and an old one is forgotten
    interval: 1m
    input_series:
      - {series: 'kvgate_count_mismatches_total{model="first"}', values: _x80 1x10}
      - {series: 'kvgate_count_mismatches_total{model="again"}', values: 1x80 2x10}
      - {series: 'kvgate_count_mismatches_total{model="old"}', values: 1x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="KvgateCountMismatch", model="first"}', value: 1}
          - {labels: '{alertname="KvgateCountMismatch", model="again"}', value: 1}

  - name: a proxy in trouble beside a well one
    interval: 1m
    input_series:
      - {series: 'kvgate_upstream_up{instance="ill"}', values: 1x10}
      - {series: 'kvgate_store_up{instance="ill"}', values: 0x10}
      - {series: 'kvgate_usage_saved{instance="ill"}', values: 0x10}
      - {series: 'kvgate_usage_saved{instance="well"}', values: 1x9 0}
      - {series: 'kvgate_reloads_total{instance="ill", result="refused"}', values: 0x4 1x5}
      - {series: 'kvgate_event_loop_lag_seconds{instance="ill"}', values: 0.5x10}
      - {series: 'kvgate_log_lines_dropped_total{instance="ill"}', values: 0+100x10}
      - {series: 'kvgate_upstream_up{instance="well"}', values: 1x10}
      - {series: 'kvgate_store_up{instance="well"}', values: 1x9 0}
      - {series: 'kvgate_reloads_total{instance="well", result="applied"}', values: 0x4 1x5}
      - {series: 'kvgate_reloads_total{instance="well", result="refused"}', values: 3x10}
      - {series: 'kvgate_event_loop_lag_seconds{instance="well"}', values: 0.01x9 1}
      - {series: 'kvgate_log_lines_dropped_total{instance="well"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KvgateStoreDown", instance="ill"}', value: 1}
          - {labels: '{alertname="KvgateReloadRefused", instance="ill"}', value: 1}
          - {labels: '{alertname="KvgateShortOfCpu", instance="ill"}', value: 1}
          - {labels: '{alertname="KvgateLogLinesDropped", instance="ill"}', value: 1}
          - {labels: '{alertname="KvgateUsageNotSaved", instance="ill"}', value: 1}

  - name: a budget that is 80% spent is one alert, however many proxies report it
    interval: 1m
    input_series:
      - {series: 'kvgate_budget_tokens{instance="a", tenant="low", period="day"}', values: 1000x2}
      - {series: 'kvgate_budget_left_tokens{instance="a", tenant="low", period="day"}', values: 200x2}
      - {series: 'kvgate_budget_tokens{instance="b", tenant="low", period="day"}', values: 1000x2}
      - {series: 'kvgate_budget_left_tokens{instance="b", tenant="low", period="day"}', values: 199x2}
      - {series: 'kvgate_budget_tokens{instance="a", tenant="fine", period="day"}', values: 1000x2}
      - {series: 'kvgate_budget_left_tokens{instance="a", tenant="fine", period="day"}', values: 201x2}
    promql_expr_test:
      - expr: count by (alertname, tenant) (ALERTS{alertstate="firing", alertname!="KvgateDown"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="KvgateBudgetNearlySpent", tenant="low"}', value: 1}
