global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [/etc/prometheus/rules/*.yaml]
scrape_configs:
  - job_name: radioscape
    static_configs:
      - targets: ["radioscape:7651"]
        labels: {namespace: radioscape, pod: radioscape}  # as on Kubernetes, for the rules and dashboards
      - targets: ["console:7651"]
        labels: {namespace: radioscape, pod: console}
