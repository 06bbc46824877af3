# For the monitoring profile of docker-compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fanline
    authorization:
      credentials_file: /run/secrets/admin_token
    # A service's name has an address for each of its containers, so `--scale` needs no change here.
    dns_sd_configs:
      - { type: A, refresh_interval: 15s, port: 8000, names: [serve] }
      - type: A
        refresh_interval: 15s
        port: 9464
        names: [relay, timeline, push, analytics, archiver, scheduler]
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: service }
