global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: acurt
    static_configs:
      - targets: ["server:9464", "stream:9464", "refresh:9464", "results:9464"]
