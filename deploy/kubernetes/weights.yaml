# The pools' pods mount this. nodes.yaml makes it a folder on whichever node a pod runs on.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: batchwright-weights}
spec:
  storageClassName: ""
  volumeName: batchwright-weights
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
