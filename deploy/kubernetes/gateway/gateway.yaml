# Written by `make render-deploy` from deploy/chart. Do not edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-gateway
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  replicas: 2
  # Gateways are not ready before a Triton is.
  progressDeadlineSeconds: 4200
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton-gateway
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001 # which lets the gateway read its Secrets
        fsGroupChangePolicy: OnRootMismatch # or each start would walk every file of a volume
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: triton-gateway
      terminationGracePeriodSeconds: 70
      containers:
        - name: gateway
          image: "triton-gateway:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [triton-gateway, serve, --host, "0.0.0.0"]
          env:
            - name: GATEWAY_GRPC_PORT
              value: "8081"
            - name: GATEWAY_METRICS__PORT
              value: "8082"
            - name: GATEWAY_HEALTH__REQUIRED_MODELS
              value: any
            - name: GATEWAY_SHM__MODE
              value: "off"
            - name: GATEWAY_SHUTDOWN__DELAY_MS
              value: "5000"
            - name: GATEWAY_WORKERS
              value: "2"
            - name: GATEWAY_TRITON
              value: ""
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
            - {name: metrics, containerPort: 8082}
          startupProbe:
            httpGet: {path: /health/live, port: http, scheme: HTTP}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health/ready, port: http, scheme: HTTP}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "2"
              memory: 3Gi
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: gateway-tmp, mountPath: /tmp}
      volumes:
        - name: gateway-tmp
          emptyDir: {medium: Memory, sizeLimit: 128Mi}
---
# Only Prometheus may read the gateway's metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton-gateway
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  podSelector:
    matchLabels: {"app.kubernetes.io/name":"triton-gateway"}
  ingress:
    - ports: [{port: http}, {port: grpc}]
    - ports: [{port: metrics}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton-gateway
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-gateway
---
apiVersion: v1
kind: Service
metadata:
  name: triton-gateway
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: triton-gateway
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# The metrics need no key. They have a Service of their own, as the one above may be made public.
apiVersion: v1
kind: Service
metadata:
  name: triton-gateway-metrics
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: triton-gateway
  ports:
    - {name: metrics, port: 8082, targetPort: metrics}
