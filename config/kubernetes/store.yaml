# The store. Its disk keeps budgets and usage. It needs no standby: the proxies carry on without it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate-store
spec:
  replicas: 1
  strategy: {type: Recreate}  # two stores at once would each see half of the proxies
  selector:
    matchLabels: {app.kubernetes.io/name: kvgate-store}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvgate-store}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8-alpine
          args: [valkey-server, --save, "", --appendonly, "yes", --dir, /data]
          volumeMounts:
            - {name: data, mountPath: /data}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: kvgate-store}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvgate-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvgate-store
spec:
  selector: {app.kubernetes.io/name: kvgate-store}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# It has no password, so only the proxies may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvgate-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvgate-store}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvgate}
