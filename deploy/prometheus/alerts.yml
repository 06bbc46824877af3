# Several processes report the installation's figures, so each rule takes their maximum.
# src/fanline/maintenance/alerts/rules.py has the same rules for the webhook.
groups:
  - name: fanline
    rules:
      - alert: FanlineNewDeadLetters
        expr: max by (consumer) (fanline_dead_letters_new) > 0
        labels: { severity: warning }
        annotations:
          summary: 'New dead letters of {{ or $labels.consumer "no consumer" }}: {{ $value }}.'
          runbook: docs/how-to/runbook.md#fanlinenewdeadletters

      - alert: FanlineBreakerOpen
        expr: max by (consumer) (fanline_breaker_state) > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: 'The breaker of {{ $labels.consumer }} is open.'
          runbook: docs/how-to/runbook.md#fanlinebreakeropen

      - alert: FanlineBacklogGrowing
        expr: >-
          max by (consumer) (fanline_backlog) > 1000
          > max by (consumer) (fanline_backlog offset 5m)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'The backlog of {{ $labels.consumer }} has grown to {{ printf "%.0f" $value }}.'
          runbook: docs/how-to/runbook.md#fanlinebackloggrowing

      - alert: FanlineKeyHeld
        expr: max by (consumer) (fanline_key_held_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: 'A key of {{ $labels.consumer }} has been held for {{ printf "%.0f" $value }} s.'
          runbook: docs/how-to/runbook.md#fanlinekeyheld

      - alert: FanlineOutboxStuck
        expr: max(fanline_outbox_age_seconds) > 60
        labels: { severity: critical }
        annotations:
          summary: 'The oldest event in the outbox has waited {{ printf "%.0f" $value }} s.'
          runbook: docs/how-to/runbook.md#fanlineoutboxstuck

      - alert: FanlineJobFailed
        expr: max by (job_name) (fanline_job_failed_runs) > 0
        labels: { severity: warning }
        annotations:
          summary: 'Failed runs of the job {{ $labels.job_name }}: {{ $value }}.'
          runbook: docs/how-to/runbook.md#fanlinejobfailed

      - alert: FanlineNoWorker
        expr: >-
          max by (consumer) (fanline_backlog) > 0
          and max by (consumer) (fanline_workers + fanline_consumer_held) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: 'Events wait for {{ $labels.consumer }}, which has no worker.'
          runbook: docs/how-to/runbook.md#fanlinenoworker

      - alert: FanlineArchiverBehind
        expr: max(fanline_dead_letters_unarchived) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'Dead letters that wait in the broker for an archiver: {{ printf "%.0f" $value }}.'
          runbook: docs/how-to/runbook.md#fanlinearchiverbehind

      - alert: FanlineBrokerAway
        expr: max(fanline_server_up{server="rabbitmq"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'RabbitMQ is away. Events wait in the outbox.'
          runbook: docs/how-to/runbook.md#fanlinebrokeraway

      - alert: FanlineDatabaseAway
        expr: max(fanline_server_up{server="postgres"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'PostgreSQL is away.'
          runbook: docs/how-to/runbook.md#fanlinedatabaseaway

      - alert: FanlineUnmonitored
        expr: absent(fanline_server_up)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: 'Neither serve nor the scheduler is scraped, so no other alert can fire.'
          runbook: docs/how-to/runbook.md#fanlineunmonitored
