# Batchwright without its pools, which `batchwright manifests POOL` prints. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: batchwright
labels:
  - pairs: {app.kubernetes.io/name: batchwright}
    includeSelectors: true
resources:
  - namespace.yaml
  - settings.yaml
  - web.yaml
  - gateway.yaml
  - worker.yaml
  - beat.yaml
  - weights.yaml
patches:
  - path: every-role.yaml
    target: {kind: Deployment}
