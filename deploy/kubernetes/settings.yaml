# Every pod reads this, a pool's too. What is secret is in the Secret of the same name.
apiVersion: v1
kind: ConfigMap
metadata: {name: batchwright}
data:
  BATCHWRIGHT_PRODUCTION: "true"
  BATCHWRIGHT_GRPC_PORT: "50051"
  BATCHWRIGHT_GATEWAY_URL: http://batchwright-gateway:8001
  BATCHWRIGHT_KUBERNETES_URL: https://kubernetes.default.svc
  # An ingress controller's pods have no fixed address.
  BATCHWRIGHT_TRUSTED_PROXY: "*"
