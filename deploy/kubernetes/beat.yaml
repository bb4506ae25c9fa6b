apiVersion: apps/v1
kind: Deployment
metadata: {name: batchwright-beat}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: beat}
  template:
    metadata:
      labels: {app.kubernetes.io/component: beat}
    spec:
      containers:
        - name: batchwright
          command: [batchwright, beat, --host, 0.0.0.0, --port, "8002"]
          ports:
            - {name: http, containerPort: 8002}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
