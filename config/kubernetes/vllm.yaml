# vLLM behind a headless Service, whose name resolves to every ready pod.
# If vLLM already runs in your cluster, keep the Service alone and change its selector.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # needs no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      # Otherwise the Service sets VLLM_PORT=tcp://..., which vLLM reads as a setting of its own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --enable-prompt-token-ids  # so that answers can be paused and moved; 0.36 and later
            - --enable-prompt-tokens-details  # so that cached tokens are reported
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 120  # 20 minutes to download and load the model
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # The pod leaves DNS at once. This gives the answers that it is writing time to end.
            preStop:
              exec: {command: [sleep, "120"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
# Only kvgate may reach vLLM, or any pod could bypass every limit. If Prometheus scrapes vLLM itself,
# add its pods here. This needs a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvgate}
