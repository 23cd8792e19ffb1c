global:
  scrape_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: ctxmem
    scheme: https
    tls_config:
      ca_file: ca.pem
    authorization:
      credentials_file: monitor.token
    static_configs:
      - targets: ["192.0.2.1:7422", "192.0.2.2:7422", "192.0.2.3:7422"]
