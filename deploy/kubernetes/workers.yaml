# These name no replicas: KEDA owns the number, and each `kubectl apply` would reset it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: timeline
  labels: { app.kubernetes.io/component: timeline }
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: timeline }
  template:
    metadata:
      labels: { app.kubernetes.io/component: timeline }
    spec:
      containers:
        - name: fanline
          args: [consume, timeline]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: push
  labels: { app.kubernetes.io/component: push }
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: push }
  template:
    metadata:
      labels: { app.kubernetes.io/component: push }
    spec:
      containers:
        - name: fanline
          args: [consume, push]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: analytics
  labels: { app.kubernetes.io/component: analytics }
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: analytics }
  template:
    metadata:
      labels: { app.kubernetes.io/component: analytics }
    spec:
      containers:
        - name: fanline
          args: [consume, analytics]
