"""The alerts of deploy/prometheus/alerts.yml, sent to a webhook where there is no Prometheus."""

from fanline.maintenance.alerts.webhook import run_alerts as run_alerts
