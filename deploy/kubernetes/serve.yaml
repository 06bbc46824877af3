apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
  labels: { app.kubernetes.io/component: serve }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/component: serve }
  template:
    metadata:
      labels: { app.kubernetes.io/component: serve }
    spec:
      containers:
        - name: fanline
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          ports:
            - { name: http, containerPort: 8000 }
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving.
            preStop:
              exec: { command: [sleep, "5"] }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/component: serve }
---
apiVersion: v1
kind: Service
metadata:
  name: serve
spec:
  selector: { app.kubernetes.io/component: serve }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: serve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/component: serve }
