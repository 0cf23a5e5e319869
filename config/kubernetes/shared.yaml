# A few instances that all applications share, at pgweir:6432.
#   kubectl create secret generic pgweir --from-literal=url=postgresql://app:PASSWORD@db/app
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgweir
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: pgweir}
  template:
    metadata:
      labels: {app: pgweir}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9127"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: pgweir
          image: pgweir:0.1.0  # built from the Dockerfile, and pushed to your registry
          env:
            - name: PGWEIR_URL
              valueFrom:
                secretKeyRef: {name: pgweir, key: url}
            # In a rollout, old and new pods overlap: the server needs room for 4 times (10 + 10).
            - {name: PGWEIR_POOL_SIZE, value: "10"}
            - {name: PGWEIR_MAX_OVERFLOW, value: "10"}
            # The Service goes on sending connections here for a moment after SIGTERM.
            - {name: PGWEIR_SHUTDOWN_DELAY, value: 5s}
            - {name: PGWEIR_STATS_USERS, value: app}
            - {name: PGWEIR_LOG_FORMAT, value: json}
          ports:
            - {name: postgres, containerPort: 6432}
            - {name: metrics, containerPort: 9127}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: pgweir
spec:
  selector: {app: pgweir}
  # A cancel is a connection of its own, and must reach the instance that has the query.
  sessionAffinity: ClientIP
  ports:
    - {name: postgres, port: 6432, targetPort: postgres}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgweir
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pgweir}
