"""The alerts of deploy/prometheus/alerts.yml, sent to a webhook where there is no Prometheus."""

from fanline.maintenance.alerts.watch import run_alerts

__all__ = ["run_alerts"]
