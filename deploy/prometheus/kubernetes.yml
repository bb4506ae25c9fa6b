# Merge this into prometheus.yml. The token file holds what `batchwright token --role viewer` prints.
scrape_configs:
  - job_name: batchwright-gateway
    scrape_interval: 5s
    authorization:
      credentials_file: batchwright-token
    static_configs:
      - targets: ["batchwright-gateway.batchwright.svc:8001"]
        labels: {namespace: batchwright}
