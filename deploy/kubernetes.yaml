# The server, and a job of two nodes that uses it. Put in your own two images, and first make their token:
#   openssl rand -hex 16 | kubectl create secret generic rankstore --from-file=token=/dev/stdin
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rankstore
spec:
  # Two at once would be two stores, unless they had an upstream.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: rankstore}
  template:
    metadata:
      labels: {app: rankstore}
    spec:
      containers:
        - name: server
          image: registry.example.com/rankstore
          args: [serve]
          env:
            - {name: RANKSTORE_LISTEN, value: "0.0.0.0:29500"}
            - {name: RANKSTORE_ADMIN, value: "0.0.0.0:29501"}
            - {name: RANKSTORE_MAX_MEMORY, value: 1Gi}
            - name: RANKSTORE_TOKEN
              valueFrom:
                secretKeyRef: {name: rankstore, key: token}
          ports:
            - {name: store, containerPort: 29500}
            - {name: admin, containerPort: 29501}
          readinessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: Service
metadata:
  name: rankstore
spec:
  selector: {app: rankstore}
  ports:
    - {name: store, port: 29500, targetPort: store}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 2
  completions: 2
  # A pod that is lost is made anew, and takes the lost one's ranks.
  backoffLimit: 6
  template:
    spec:
      restartPolicy: Never
      # Workers get 30 s to save, and node 0 then serves the other nodes' for as long.
      terminationGracePeriodSeconds: 70
      containers:
        - name: agent
          image: registry.example.com/train
          command:
            - torchrun
            - --rdzv-backend=rankstore
            - --rdzv-endpoint=tcp://rankstore:29500
            - --rdzv-id=$(JOB_UID)
            - --nnodes=2
            - --nproc-per-node=1
            - --max-restarts=3
            - train.py
          env:
            # By this variable, a pod that comes too late knows that its own job has succeeded, and exits with 0.
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: RANKSTORE_TOKEN
              valueFrom:
                secretKeyRef: {name: rankstore, key: token}
