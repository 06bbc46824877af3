# One worker for each 10,000 events of a consumer's backlog. RabbitMQ counts those that travel alone,
# and PostgreSQL those in packs or held for a busy handler. Those behind a key or a limit do not count.
#
# Over HTTP, because AMQP counts no event that a worker has prefetched. Never to zero, because a
# broker that has just restarted reports full queues as empty. The caps keep the workers'
# connections within PostgreSQL's limit.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: rabbitmq
spec:
  secretTargetRef:
    - { parameter: host, name: fanline, key: FANLINE_MANAGEMENT_URL }
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: postgresql
spec:
  secretTargetRef:
    - { parameter: connection, name: fanline, key: FANLINE_DATABASE_URL }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: timeline
spec:
  scaleTargetRef: { name: timeline }
  minReplicaCount: 1
  maxReplicaCount: 6
  triggers:
    - type: rabbitmq
      authenticationRef: { name: rabbitmq }
      metadata:
        protocol: http
        vhostName: /
        queueName: ^timeline\.(vip|worker)$
        useRegex: "true"
        operation: sum
        mode: QueueLength
        value: "10000"
    - type: postgresql
      authenticationRef: { name: postgresql }
      metadata:
        query: >-
          SELECT coalesce(sum(events), 0) FROM (
            SELECT events FROM fanline.packs WHERE consumer = 'timeline' UNION ALL
            SELECT events FROM fanline.gates WHERE consumer = 'timeline' AND reason IS NULL) waiting
        targetQueryValue: "10000"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: push
spec:
  scaleTargetRef: { name: push }
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: rabbitmq
      authenticationRef: { name: rabbitmq }
      metadata:
        protocol: http
        vhostName: /
        queueName: ^push\.(vip|worker)$
        useRegex: "true"
        operation: sum
        mode: QueueLength
        value: "10000"
    - type: postgresql
      authenticationRef: { name: postgresql }
      metadata:
        query: >-
          SELECT coalesce(sum(events), 0) FROM (
            SELECT events FROM fanline.packs WHERE consumer = 'push' UNION ALL
            SELECT events FROM fanline.gates WHERE consumer = 'push' AND reason IS NULL) waiting
        targetQueryValue: "10000"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: analytics
spec:
  scaleTargetRef: { name: analytics }
  minReplicaCount: 1
  maxReplicaCount: 2
  triggers:
    - type: rabbitmq
      authenticationRef: { name: rabbitmq }
      metadata:
        protocol: http
        vhostName: /
        queueName: ^analytics\.(vip|worker)$
        useRegex: "true"
        operation: sum
        mode: QueueLength
        value: "10000"
    - type: postgresql
      authenticationRef: { name: postgresql }
      metadata:
        query: >-
          SELECT coalesce(sum(events), 0) FROM (
            SELECT events FROM fanline.packs WHERE consumer = 'analytics' UNION ALL
            SELECT events FROM fanline.gates WHERE consumer = 'analytics' AND reason IS NULL) waiting
        targetQueryValue: "10000"
