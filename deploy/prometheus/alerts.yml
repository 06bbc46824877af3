# fanline itself decides when a concern holds, so a rule only says how long it must last.
# Several processes report the same concerns, so each rule takes their maximum.
groups:
  - name: fanline
    rules:
      - alert: FanlineDatabaseAway
        expr: max(fanline_concern{kind="database_away"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'PostgreSQL is away.'
          runbook: docs/how-to/runbook.md#fanlinedatabaseaway

      - alert: FanlineBrokerAway
        expr: max(fanline_concern{kind="broker_away"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'RabbitMQ is away. Events wait in the outbox.'
          runbook: docs/how-to/runbook.md#fanlinebrokeraway

      - alert: FanlineNodeAway
        expr: max(fanline_concern{kind="node_away"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'A node of the RabbitMQ cluster is away.'
          runbook: docs/how-to/runbook.md#fanlinenodeaway

      - alert: FanlineRedisAway
        expr: max(fanline_concern{kind="redis_away"}) > 0
        for: 15s
        labels: { severity: critical }
        annotations:
          summary: 'Redis is away. The events of external handlers wait.'
          runbook: docs/how-to/runbook.md#fanlineredisaway

      - alert: FanlineUnreadable
        expr: max(fanline_concern{kind="unreadable"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'The state of the pipeline cannot be read.'
          runbook: docs/how-to/runbook.md#fanlineunreadable

      - alert: FanlineNoRelay
        expr: max(fanline_concern{kind="no_relay"}) > 0
        for: 15s
        labels: { severity: critical }
        annotations:
          summary: 'No relay runs. Events wait in the outbox.'
          runbook: docs/how-to/runbook.md#fanlinenorelay

      - alert: FanlineNoArchiver
        expr: max(fanline_concern{kind="no_archiver"}) > 0
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: 'No archiver runs.'
          runbook: docs/how-to/runbook.md#fanlinenoarchiver

      - alert: FanlineNoScheduler
        expr: max(fanline_concern{kind="no_scheduler"}) > 0
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: 'No scheduler runs.'
          runbook: docs/how-to/runbook.md#fanlinenoscheduler

      - alert: FanlineNoWorker
        expr: max by (consumer) (fanline_concern{kind="no_worker"}) > 0
        for: 100s
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.consumer }} has no worker.'
          runbook: docs/how-to/runbook.md#fanlinenoworker

      - alert: FanlineQueueMissing
        expr: max(fanline_concern{kind="queue_missing"}) > 0
        for: 90s
        labels: { severity: critical }
        annotations:
          summary: 'RabbitMQ lacks a queue.'
          runbook: docs/how-to/runbook.md#fanlinequeuemissing

      - alert: FanlineOutboxStuck
        expr: max(fanline_concern{kind="outbox_stuck"}) > 0
        for: 45s
        labels: { severity: critical }
        annotations:
          summary: 'Events are stuck in the outbox.'
          runbook: docs/how-to/runbook.md#fanlineoutboxstuck

      - alert: FanlineBreakerOpen
        expr: max by (consumer) (fanline_concern{kind="breaker_open"}) > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: 'The breaker of {{ $labels.consumer }} is open.'
          runbook: docs/how-to/runbook.md#fanlinebreakeropen

      - alert: FanlineConsumerFailing
        expr: max by (consumer) (fanline_concern{kind="failing"}) > 0
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.consumer }} is failing.'
          runbook: docs/how-to/runbook.md#fanlineconsumerfailing

      - alert: FanlineEventsParked
        expr: max by (consumer) (fanline_concern{kind="parked"}) > 0
        labels: { severity: warning }
        annotations:
          summary: 'Events of {{ $labels.consumer }} stay parked.'
          runbook: docs/how-to/runbook.md#fanlineeventsparked

      - alert: FanlineBacklogGrowing
        expr: max by (consumer) (fanline_concern{kind="backlog_growing"}) > 0
        for: 4m
        labels: { severity: warning }
        annotations:
          summary: 'The backlog of {{ $labels.consumer }} is old, and not shrinking.'
          runbook: docs/how-to/runbook.md#fanlinebackloggrowing

      - alert: FanlineKeyHeld
        expr: max by (consumer) (fanline_concern{kind="key_held"}) > 0
        labels: { severity: warning }
        annotations:
          summary: 'A key of {{ $labels.consumer }} has been held for over 15 minutes.'
          runbook: docs/how-to/runbook.md#fanlinekeyheld

      - alert: FanlineConsumerPaused
        expr: max by (consumer) (fanline_concern{kind="paused"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.consumer }} is paused.'
          runbook: docs/how-to/runbook.md#fanlineconsumerpaused

      - alert: FanlineShedding
        expr: max(fanline_concern{kind="shedding"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: 'Shedding holds work back.'
          runbook: docs/how-to/runbook.md#fanlineshedding

      - alert: FanlineNewDeadLetters
        expr: max by (consumer) (fanline_concern{kind="dead_letters"}) > 0
        labels: { severity: warning }
        annotations:
          summary: 'There are new dead letters of {{ or $labels.consumer "no consumer" }}.'
          runbook: docs/how-to/runbook.md#fanlinenewdeadletters

      - alert: FanlineOldDeadLetters
        expr: max by (consumer) (fanline_concern{kind="old_dead_letters"}) > 0
        for: 24h
        labels: { severity: warning }
        annotations:
          summary: 'Dead letters of {{ or $labels.consumer "no consumer" }} are still open.'
          runbook: docs/how-to/runbook.md#fanlineolddeadletters

      - alert: FanlineArchiverBehind
        expr: max(fanline_concern{kind="unarchived"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'Dead letters wait in the broker for an archiver.'
          runbook: docs/how-to/runbook.md#fanlinearchiverbehind

      - alert: FanlineUndecodable
        expr: max(fanline_concern{kind="undecodable"}) > 0
        labels: { severity: warning }
        annotations:
          summary: 'The broker holds messages that cannot be decoded.'
          runbook: docs/how-to/runbook.md#fanlineundecodable

      - alert: FanlineJobFailed
        expr: >-
          max by (job_name) (label_replace(
          fanline_concern{kind="job_failed"}, "job_name", "$1", "subject", "(.*)")) > 0
        labels: { severity: warning }
        annotations:
          summary: 'The job {{ $labels.job_name }} has a failed run.'
          runbook: docs/how-to/runbook.md#fanlinejobfailed

      - alert: FanlineSourceSilent
        expr: >-
          max by (source) (label_replace(
          fanline_concern{kind="source_silent"}, "source", "$1", "subject", "(.*)")) > 0
        for: 100s
        labels: { severity: critical }
        annotations:
          summary: 'The source {{ $labels.source }} does not answer.'
          runbook: docs/how-to/runbook.md#fanlinesourcesilent

      - alert: FanlineSourceFailing
        expr: >-
          max by (source) (label_replace(
          fanline_concern{kind="source_failing"}, "source", "$1", "subject", "(.*)")) > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: 'The source {{ $labels.source }} cannot be read.'
          runbook: docs/how-to/runbook.md#fanlinesourcefailing

      - alert: FanlineTypeRefused
        expr: >-
          max by (source) (label_replace(
          fanline_concern{kind="type_refused"}, "source", "$1", "subject", "(.*)")) > 0
        labels: { severity: warning }
        annotations:
          summary: 'The source {{ $labels.source }} refuses an event type.'
          runbook: docs/how-to/runbook.md#fanlinetyperefused

      - alert: FanlineSubscriberSilent
        expr: >-
          max by (subscriber) (label_replace(
          fanline_concern{kind="subscriber_silent"}, "subscriber", "$1", "subject", "(.*)")) > 0
        for: 100s
        labels: { severity: warning }
        annotations:
          summary: 'The subscriber {{ $labels.subscriber }} is silent.'
          runbook: docs/how-to/runbook.md#fanlinesubscribersilent

      - alert: FanlineSubscriberBehind
        expr: >-
          max by (subscriber) (label_replace(
          fanline_concern{kind="subscriber_behind"}, "subscriber", "$1", "subject", "(.*)")) > 0
        labels: { severity: warning }
        annotations:
          summary: 'The subscriber {{ $labels.subscriber }} is far behind.'
          runbook: docs/how-to/runbook.md#fanlinesubscriberbehind

      - alert: FanlineUnmonitored
        expr: absent(fanline_server_up)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: 'Neither serve nor the scheduler is scraped, so no other alert can fire.'
          runbook: docs/how-to/runbook.md#fanlineunmonitored
