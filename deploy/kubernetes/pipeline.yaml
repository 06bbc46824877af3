apiVersion: apps/v1
kind: Deployment
metadata:
  name: relay
  labels: { app.kubernetes.io/component: relay }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/component: relay }
  template:
    metadata:
      labels: { app.kubernetes.io/component: relay }
    spec:
      containers:
        - name: fanline
          args: [relay]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: archiver
  labels: { app.kubernetes.io/component: archiver }
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/component: archiver }
  template:
    metadata:
      labels: { app.kubernetes.io/component: archiver }
    spec:
      containers:
        - name: fanline
          args: [dlq, archive]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
  labels: { app.kubernetes.io/component: scheduler }
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/component: scheduler }
  template:
    metadata:
      labels: { app.kubernetes.io/component: scheduler }
    spec:
      containers:
        - name: fanline
          args: [scheduler]
