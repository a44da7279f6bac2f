# A scheduler and four workers with mutual TLS. See README.md for the image and the secret.
apiVersion: v1
kind: Service
metadata: {name: dtrees-scheduler}
spec:
  selector: {app: dtrees-scheduler}
  ports: [{port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dtrees-scheduler}
spec:
  selector: {matchLabels: {app: dtrees-scheduler}}
  template:
    metadata: {labels: {app: dtrees-scheduler}}
    spec:
      containers:
        - name: scheduler
          image: IMAGE
          command: [dask, scheduler, --protocol=tls, --port=8786, "--dashboard-address=127.0.0.1:8787"]
          env: [{name: DASK_CONFIG, value: /etc/dtrees/dask.yaml}]
          resources: {limits: {cpu: "4", memory: 8Gi}}
          volumeMounts: [{name: tls, mountPath: /etc/dtrees, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: dtrees-tls}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dtrees-workers}
spec:
  replicas: 4
  selector: {matchLabels: {app: dtrees-worker}}
  template:
    metadata: {labels: {app: dtrees-worker}}
    spec:
      containers:
        - name: worker
          image: IMAGE
          command:
            - dask
            - worker
            - tls://dtrees-scheduler:8786
            - --nthreads=8
            - --memory-limit=30GiB
            - --local-directory=/scratch
            - --dashboard-address=127.0.0.1:0
          env: [{name: DASK_CONFIG, value: /etc/dtrees/dask.yaml}]
          resources: {limits: {cpu: "8", memory: 32Gi}}
          volumeMounts:
            - {name: tls, mountPath: /etc/dtrees, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: tls, secret: {secretName: dtrees-tls}}
        - {name: scratch, emptyDir: {}}
