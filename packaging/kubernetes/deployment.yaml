# One server that stays. docs/server/serve.md says how to make its image and its key.
# A change to the pod's template replaces the pod, which ends the sessions that have no standby.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outboard
spec:
  # A session resumes only at the server that holds it, so give each further server a Service of its own.
  replicas: 1
  strategy:
    type: Recreate # the new pod needs the old one's GPU
  selector:
    matchLabels:
      app.kubernetes.io/name: outboard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: outboard
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "14834"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service would set OUTBOARD_PORT and the like
      terminationGracePeriodSeconds: 600 # for sessions to finish
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: outboard
          image: outboard:0.2.0
          args: [serve, --key-file, /etc/outboard/key, --metrics, "0.0.0.0:14834", --drain-timeout, 9m]
          ports:
            - { name: link, containerPort: 14833 }
            - { name: metrics, containerPort: 14834 }
          resources:
            limits:
              nvidia.com/gpu: 1
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
          # Not /healthz: a restart would end every session, and cures neither a drain nor a missing GPU.
          livenessProbe:
            httpGet: { path: /metrics, port: metrics }
            periodSeconds: 20
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: key, mountPath: /etc/outboard, readOnly: true }
            - { name: home, mountPath: /var/lib/outboard }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm } # for the kernels that the driver compiles
      volumes:
        - name: key
          secret: { secretName: outboard, defaultMode: 288 } # 0440
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
