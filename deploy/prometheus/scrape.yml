# Merge this into prometheus.yml. The token file holds what `batchwright token --role viewer` prints.
rule_files:
  - rules.yml
scrape_configs:
  - job_name: batchwright
    scrape_interval: 30s
    authorization:
      credentials_file: batchwright-token
    static_configs:
      - targets: ["localhost:8000"]
