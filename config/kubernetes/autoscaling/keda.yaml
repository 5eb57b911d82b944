# Scales the vLLM Deployment by the work that kvgate is offered. It needs KEDA, and a Prometheus
# that scrapes every proxy. See docs/monitoring.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1  # with no replica up there is no signal
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60  # a short burst is over before a model has loaded
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 180}]
  triggers:
    - type: prometheus
      metricType: AverageValue  # replicas = the query / the threshold, rounded up
      metadata:
        serverAddress: http://prometheus:9090
        # Batch work is left out, since it fills whatever is idle. With several models, name one.
        query: sum(kvgate_demand_replicas{priority!="batch"})
        threshold: "0.75"  # how full each replica is to be
        ignoreNullValues: "false"  # no signal is then an error, and not a reason to scale down
