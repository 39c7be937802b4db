apiVersion: 1
providers:
  - {name: triton-gateway, type: file, options: {path: /etc/dashboards}}
