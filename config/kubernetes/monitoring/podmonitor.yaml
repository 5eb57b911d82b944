# Has the Prometheus Operator scrape each proxy. It needs that operator, so it is applied by itself.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvgate
  # Add the labels that your Prometheus's podMonitorSelector asks for.
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvgate}
  # This label's value becomes the job's name, and the alerts look for the job `kvgate`.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: admin
      path: /metrics
      interval: 15s
      # Budgets name their listed members only to a scrape with one of admin.api_keys:
      # authorization: {credentials: {name: kvgate-keys, key: admin}}
