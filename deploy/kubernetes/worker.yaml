apiVersion: apps/v1
kind: Deployment
metadata: {name: batchwright-worker}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: batchwright
          command: [batchwright, worker, --host, 0.0.0.0, --port, "8002"]
          ports:
            - {name: http, containerPort: 8002}
          env:
            - {name: BATCHWRIGHT_RUN_REPLICAS, value: "false"}
            - {name: BATCHWRIGHT_SECRETS_FOLDER, value: /run/secrets/batchwright}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets/batchwright, readOnly: true}
      serviceAccountName: batchwright-worker
      volumes:
        - name: secrets
          projected:
            sources:
              - serviceAccountToken: {path: kubernetes-token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: kubernetes-ca.crt}]
---
# It may do nothing, until a pool's manifests let it patch that pool's HPA.
apiVersion: v1
kind: ServiceAccount
metadata: {name: batchwright-worker}
