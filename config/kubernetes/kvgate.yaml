# Two proxies. They need the image and the Secret that docs/deploy.md describes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvgate
data:
  kvgate.yaml: |
    upstreams:
      - url: http://vllm:8000
        discover: dns
    # For the status page, use the link in a pod's log, or add a key to the Secret and set:
    # admin: {api_keys: ["file:/etc/kvgate-keys/admin"]}
    store: {url: "redis://kvgate-store:6379"}
    tenants:
      app:
        api_keys: ["file:/etc/kvgate-keys/app"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: kvgate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvgate}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      # The preStop sleep, timeouts.drain_seconds, and 10 s to save usage and exit.
      terminationGracePeriodSeconds: 320
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvgate}
      containers:
        - name: kvgate
          image: kvgate:0.2.0
          args: [serve, --config, /etc/kvgate/kvgate.yaml]
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          startupProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving. Without
            # this, a proxy that happens to be idle would exit before then.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}  # room for limits.max_memory_bytes, connections and a tokenizer
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: a file mounted that way never changes, so it would never be reloaded.
          volumeMounts:
            - {name: settings, mountPath: /etc/kvgate, readOnly: true}
            - {name: keys, mountPath: /etc/kvgate-keys, readOnly: true}
            - {name: tokenizers, mountPath: /home/kvgate}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: kvgate}}
        - {name: keys, secret: {secretName: kvgate-keys}}
        - {name: tokenizers, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: kvgate
spec:
  selector: {app.kubernetes.io/name: kvgate}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kvgate}
