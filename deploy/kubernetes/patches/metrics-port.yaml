# For every process but `serve`, which has health and metrics on the port of its API.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: fanline
          env:
            - { name: FANLINE_METRICS_PORT, value: "9464" }
          ports:
            - { name: http, containerPort: 9464 }
