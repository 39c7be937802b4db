global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: triton-gateway
    static_configs:
      - targets: ["gateway:8082"]
  - job_name: triton
    static_configs:
      - targets: ["triton:8002"]
