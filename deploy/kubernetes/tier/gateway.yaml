apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-gateway
spec:
  template:
    spec:
      containers:
        - name: gateway
          env:
            - {name: GATEWAY_TRITON, value: "triton:8001"}
            # All gateways see the same models, so one bad model would make them all unready.
            - {name: GATEWAY_HEALTH__REQUIRED_MODELS, value: any}
            - {name: GATEWAY_SHM__MODE, value: "off"}
