# promtool test rules alerts.test.yml
# Each alert is quiet, then fires, then resolves.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: FanlineNewDeadLetters
    interval: 1m
    input_series:
      - { series: 'fanline_dead_letters_new{consumer="push",instance="serve"}', values: 0 3 3 0 }
      - { series: 'fanline_dead_letters_new{consumer="push",instance="scheduler"}', values: 0 3 3 0 }
      - { series: 'fanline_dead_letters_new{consumer="timeline"}', values: 0x3 }
    alert_rule_test:
      - { alertname: FanlineNewDeadLetters, eval_time: 0m }
      - alertname: FanlineNewDeadLetters
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, consumer: push }
            exp_annotations:
              summary: 'New dead letters of push: 3.'
              runbook: docs/how-to/runbook.md#fanlinenewdeadletters
      - { alertname: FanlineNewDeadLetters, eval_time: 3m }

  - name: FanlineBreakerOpen
    interval: 1m
    input_series:
      - { series: 'fanline_breaker_state{consumer="push"}', values: 0 2 1 2 0 }
      - { series: 'fanline_breaker_state{consumer="timeline"}', values: 0x4 }
    alert_rule_test:
      - { alertname: FanlineBreakerOpen, eval_time: 1m }
      - alertname: FanlineBreakerOpen
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, consumer: push }
            exp_annotations:
              summary: 'The breaker of push is open.'
              runbook: docs/how-to/runbook.md#fanlinebreakeropen
      - { alertname: FanlineBreakerOpen, eval_time: 4m }

  - name: FanlineBacklogGrowing
    interval: 1m
    input_series:
      - { series: 'fanline_backlog{consumer="timeline"}', values: 2000+1000x12 100x3 }
      - { series: 'fanline_backlog{consumer="draining"}', values: 90000-1000x16 }
      - { series: 'fanline_backlog{consumer="small"}', values: 0+10x16 }
    alert_rule_test:
      - { alertname: FanlineBacklogGrowing, eval_time: 9m }
      - alertname: FanlineBacklogGrowing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, consumer: timeline }
            exp_annotations:
              summary: 'The backlog of timeline has grown to 12000.'
              runbook: docs/how-to/runbook.md#fanlinebackloggrowing
      - { alertname: FanlineBacklogGrowing, eval_time: 13m }

  - name: FanlineKeyHeld
    interval: 1m
    input_series:
      - { series: 'fanline_key_held_seconds{consumer="orders"}', values: 840 900 960 0 }
    alert_rule_test:
      - { alertname: FanlineKeyHeld, eval_time: 1m }
      - alertname: FanlineKeyHeld
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, consumer: orders }
            exp_annotations:
              summary: 'A key of orders has been held for 960 s.'
              runbook: docs/how-to/runbook.md#fanlinekeyheld
      - { alertname: FanlineKeyHeld, eval_time: 3m }

  - name: FanlineOutboxStuck
    interval: 1m
    input_series:
      - { series: 'fanline_outbox_age_seconds', values: 0 60 120 0 }
    alert_rule_test:
      - { alertname: FanlineOutboxStuck, eval_time: 1m }
      - alertname: FanlineOutboxStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: 'The oldest event in the outbox has waited 120 s.'
              runbook: docs/how-to/runbook.md#fanlineoutboxstuck
      - { alertname: FanlineOutboxStuck, eval_time: 3m }

  - name: FanlineJobFailed
    interval: 1m
    input_series:
      - { series: 'fanline_job_failed_runs{job_name="report"}', values: 0 1 0 }
    alert_rule_test:
      - { alertname: FanlineJobFailed, eval_time: 0m }
      - alertname: FanlineJobFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, job_name: report }
            exp_annotations:
              summary: 'Failed runs of the job report: 1.'
              runbook: docs/how-to/runbook.md#fanlinejobfailed
      - { alertname: FanlineJobFailed, eval_time: 2m }

  - name: FanlineNoWorker
    interval: 1m
    input_series:
      - { series: 'fanline_backlog{consumer="push"}', values: 5x4 }
      - { series: 'fanline_workers{consumer="push"}', values: 0 0 0 1 }
      - { series: 'fanline_consumer_held{consumer="push"}', values: 0x4 }
      - { series: 'fanline_backlog{consumer="paused"}', values: 5x4 }
      - { series: 'fanline_workers{consumer="paused"}', values: 0x4 }
      - { series: 'fanline_consumer_held{consumer="paused"}', values: 1x4 }
    alert_rule_test:
      - { alertname: FanlineNoWorker, eval_time: 1m }
      - alertname: FanlineNoWorker
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, consumer: push }
            exp_annotations:
              summary: 'Events wait for push, which has no worker.'
              runbook: docs/how-to/runbook.md#fanlinenoworker
      - { alertname: FanlineNoWorker, eval_time: 3m }

  - name: FanlineArchiverBehind
    interval: 1m
    input_series:
      - { series: 'fanline_dead_letters_unarchived', values: 7x5 0 }
    alert_rule_test:
      - { alertname: FanlineArchiverBehind, eval_time: 4m }
      - alertname: FanlineArchiverBehind
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: 'Dead letters that wait in the broker for an archiver: 7.'
              runbook: docs/how-to/runbook.md#fanlinearchiverbehind
      - { alertname: FanlineArchiverBehind, eval_time: 6m }

  - name: FanlineBrokerAway
    interval: 1m
    input_series:
      - { series: 'fanline_server_up{server="rabbitmq"}', values: 1 0 0 1 }
      - { series: 'fanline_server_up{server="postgres"}', values: 1x3 }
    alert_rule_test:
      - { alertname: FanlineBrokerAway, eval_time: 1m }
      - alertname: FanlineBrokerAway
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: 'RabbitMQ is away. Events wait in the outbox.'
              runbook: docs/how-to/runbook.md#fanlinebrokeraway
      - { alertname: FanlineBrokerAway, eval_time: 3m }

  - name: FanlineDatabaseAway
    interval: 1m
    input_series:
      - { series: 'fanline_server_up{server="postgres"}', values: 1 0 0 1 }
    alert_rule_test:
      - { alertname: FanlineDatabaseAway, eval_time: 1m }
      - alertname: FanlineDatabaseAway
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: 'PostgreSQL is away.'
              runbook: docs/how-to/runbook.md#fanlinedatabaseaway
      - { alertname: FanlineDatabaseAway, eval_time: 3m }

  - name: FanlineUnmonitored
    interval: 1m
    input_series:
      - { series: 'fanline_server_up{server="postgres"}', values: 1 stale _ _ 1 }
    alert_rule_test:
      - { alertname: FanlineUnmonitored, eval_time: 2m }
      - alertname: FanlineUnmonitored
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: 'Neither serve nor the scheduler is scraped, so no other alert can fire.'
              runbook: docs/how-to/runbook.md#fanlineunmonitored
      - { alertname: FanlineUnmonitored, eval_time: 4m }
