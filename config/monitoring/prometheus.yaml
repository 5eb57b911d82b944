# A Prometheus for kvgate on this machine. See docs/deploy.md.
#
#     prometheus --config.file config/monitoring/prometheus.yaml --storage.tsdb.path ./prometheus-data
global:
  scrape_interval: 10s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # The alert KvgateDown looks for this job name.
  - job_name: kvgate
    # The admin port of every proxy, and no load balancer: each counts only its own requests.
    # From another machine, budgets name their members only to a scrape with one of admin.api_keys:
    # authorization: {credentials_file: /etc/prometheus/kvgate-admin-key}
    static_configs:
      - targets: ["127.0.0.1:8081"]
