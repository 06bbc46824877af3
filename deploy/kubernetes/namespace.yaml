apiVersion: v1
kind: Namespace
metadata:
  name: fanline
  labels:
    pod-security.kubernetes.io/enforce: restricted
