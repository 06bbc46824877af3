# Needs KEDA, your own three servers, and a secret named fanline: see docs/how-to/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fanline

images:
  - name: fanline
    newName: registry.example.com/fanline
    newTag: 0.1.0

# Its name holds a hash, so a changed setting restarts the pods.
configMapGenerator:
  - name: settings
    literals:
      - FANLINE_APP=timeline,push,analytics
      - FANLINE_METRICS_HOST=0.0.0.0

labels:
  - pairs:
      app.kubernetes.io/name: fanline
    includeSelectors: true

resources:
  - namespace.yaml
  - migrate.yaml
  - serve.yaml
  - pipeline.yaml
  - workers.yaml
  - scaling.yaml

patches:
  - path: patches/pod.yaml
    target: { kind: Deployment }
  - path: patches/pod.yaml
    target: { kind: Job }
  - path: patches/probes.yaml
    target: { kind: Deployment }
  - path: patches/metrics-port.yaml
    target: { kind: Deployment, labelSelector: "app.kubernetes.io/component!=serve" }
