site_name: fanline
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/django.md
      - how-to/frameworks.md
      - how-to/keys.md
      - how-to/middleware.md
      - how-to/jobs.md
      - how-to/services.md
      - how-to/rabbitmq.md
      - how-to/from-celery.md
      - how-to/running.md
      - how-to/embedded.md
      - how-to/servers.md
      - how-to/deploying.md
      - how-to/topology.md
      - how-to/operations.md
      - how-to/finding.md
      - how-to/dead-letters.md
      - how-to/observability.md
      - how-to/runbook.md
  - Reference:
      - reference/library.md
      - reference/cli.md
      - reference/settings.md
      - reference/admin-api.md
      - reference/console.md
      - reference/service-messages.md
      - reference/glossary.md
  - Explanation:
      - explanation/guarantees.md
      - explanation/architecture.md
      - explanation/shedding.md
      - explanation/scaling.md
      - explanation/performance.md
      - explanation/benchmark-peers.md
  - The post service:
      - post-service/http.md
      - post-service/feeds.md
      - post-service/push.md
      - post-service/importing.md
