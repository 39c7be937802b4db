apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-gateway
spec:
  template:
    spec:
      # An init container that keeps running starts before the gateway, and gets its SIGTERM
      # only once the gateway has drained and exited.
      initContainers:
        - name: triton
          restartPolicy: Always
          image: triton-gateway-triton:0.1.0
          # Only the metrics port is reachable from outside, so nobody can bypass the gateway.
          command: [triton-gateway, triton, --host, 127.0.0.1, --, --metrics-address=0.0.0.0]
          ports:
            - {name: triton-metrics, containerPort: 8002}
          startupProbe:
            exec:
              command:
                - python3
                - -c
                - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/v2/health/ready")
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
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
      containers:
        - name: gateway
          env:
            - {name: GATEWAY_TRITON, value: "127.0.0.1:8001"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - {name: triton-tmp, emptyDir: {}}
        - {name: weights, emptyDir: {}}
