apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: triton}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: triton}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 95
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triton
          image: triton-gateway-triton:0.1.0
          command: [triton-gateway, triton, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          # Not /v2/health/ready: the gateways check each model, and route around a bad one.
          readinessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Keep serving until DNS caches have dropped the pod (30 s) and its requests end.
            preStop:
              exec: {command: [sleep, "60"]}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: triton-tmp, mountPath: /tmp}
            - {name: weights, mountPath: /var/cache/huggingface}
      volumes:
        - name: shm # for the Python backend
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - {name: triton-tmp, emptyDir: {}}
        - {name: weights, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: triton
  labels: {app.kubernetes.io/name: triton}
spec:
  clusterIP: None # the name resolves to every pod, and the gateways balance between them
  selector: {app.kubernetes.io/name: triton}
  ports:
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: triton}
---
# Triton checks no keys, so only the gateways may call it, and only Prometheus may scrape it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: triton}
  ingress:
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: triton-gateway}
    - ports: [{port: metrics}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
