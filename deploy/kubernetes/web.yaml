apiVersion: apps/v1
kind: Deployment
metadata: {name: batchwright-web}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: web}
  template:
    metadata:
      labels: {app.kubernetes.io/component: web}
    spec:
      containers:
        - name: batchwright
          command: [batchwright, web, --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          # Requests go on arriving until every proxy has heard that the pod is ending.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
---
apiVersion: v1
kind: Service
metadata: {name: batchwright-web}
spec:
  selector: {app.kubernetes.io/component: web}
  ports:
    - {name: http, port: 8000, targetPort: http}
