# Each node's folder of weights. A cluster's admin applies this once; it is not in the base.
# Restricted pods may not name a hostPath, but they may claim a volume that does.
apiVersion: v1
kind: PersistentVolume
metadata: {name: batchwright-weights}
spec:
  claimRef: {namespace: batchwright, name: batchwright-weights}
  storageClassName: ""
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Gi} # Nothing enforces it.
  hostPath: {path: /var/lib/batchwright-weights, type: DirectoryOrCreate}
---
# A kubelet makes the folder for root alone to write, and fsGroup does not reach a hostPath.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: batchwright-weights, namespace: kube-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: batchwright-weights}
  template:
    metadata:
      labels: {app.kubernetes.io/name: batchwright-weights}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists}]
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: owner
          image: busybox:1.37
          command: [sh, -c, "chown 10001:10001 /weights && exec sleep 2147483647"]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: [{name: weights, mountPath: /weights}]
      volumes:
        - name: weights
          hostPath: {path: /var/lib/batchwright-weights, type: DirectoryOrCreate}
