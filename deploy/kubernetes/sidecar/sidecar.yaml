# Written by `make render-deploy` from deploy/chart. Do not edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-gateway
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  # Time to start, and the usual ten minutes to be scheduled and to pull the image.
  progressDeadlineSeconds: 4200
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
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
      initContainers:
        - name: triton
          image: "triton-gateway-triton:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - triton-gateway
            - triton
            - --host
            - 127.0.0.1
            - --
            - --metrics-address=0.0.0.0
          resources:
            limits:
              cpu: "4"
              memory: 4Gi
            requests:
              cpu: "1"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: triton-tmp, mountPath: /tmp}
            - {name: weights, mountPath: /var/cache/huggingface}
          # An init container that keeps running starts before the gateway, and gets its SIGTERM
          # only once the gateway has drained and exited.
          restartPolicy: Always
          ports:
            - {name: triton-metrics, containerPort: 8002}
          startupProbe:
            exec:
              command:
                - python3
                - -c
                - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8000/v2/health/ready")
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          # Not httpGet, which would also fail, and restart Triton, whenever the gateway is down.
          livenessProbe:
            exec:
              command:
                - python3
                - -c
                - |
                  import http.client, sys
                  try:
                      gateway = http.client.HTTPConnection("127.0.0.1:8080", timeout=2)
                      gateway.request("GET", "/health/triton")
                      sys.exit(gateway.getresponse().status == 503)
                  except Exception:
                      sys.exit(0)
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
            terminationGracePeriodSeconds: 5 # a hung Triton takes a minute to obey SIGTERM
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
            - name: GATEWAY_SHUTDOWN__DELAY_MS
              value: "5000"
            - name: GATEWAY_TRITON
              value: 127.0.0.1:8001
            - name: GATEWAY_WORKERS
              value: "2"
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
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: gateway-tmp
          emptyDir: {medium: Memory, sizeLimit: 128Mi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: "2Gi"}
        - {name: triton-tmp, emptyDir: {}}
        - name: weights
          emptyDir: {}
---
# The sum over all gateways and models, divided by how busy each Triton should be.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-gateway
  labels:
    app.kubernetes.io/name: triton-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton-gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: gateway_replicas_wanted
        target: {type: AverageValue, averageValue: 700m}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 300}
---
# Triton checks no keys, so only the gateways may call it, and only Prometheus may scrape it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
  labels:
    app.kubernetes.io/name: triton
spec:
  podSelector:
    matchLabels: {"app.kubernetes.io/name":"triton-gateway"}
  ingress:
    - ports: [{port: 8002}] # by number, since a name may not be found in an init container
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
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
  name: triton
  labels:
    app.kubernetes.io/name: triton
spec:
  clusterIP: None # the name resolves to every pod
  selector:
    app.kubernetes.io/name: triton-gateway
  ports:
    - {name: metrics, port: 8002}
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
