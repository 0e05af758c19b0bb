{{- if .Values.redis.bundled }}
{{- $name := printf "%s-redis" (include "batchmill.name" .) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "batchmill.labels" . | nindent 4 }}
spec:
  selector: {{- include "batchmill.redisPods" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- /* Its pods get a label of its name and 11 more characters, and a label holds 63. */}}
  name: {{ include "batchmill.name" . | trunc 46 | trimSuffix "-" }}-redis
  labels: {{- include "batchmill.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "batchmill.redisPods" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "batchmill.redisPods" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- include "batchmill.scheduling" .Values.redis | indent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server]
          workingDir: /data
          args: [
            --requirepass, $(REDISCLI_AUTH),
            --appendonly, "yes",
            --save, "",
            --maxmemory-policy, noeviction,
            --maxmemory, {{ quote .Values.redis.maxMemory }}
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "batchmill.redisSecret" . | quote }}, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          {{- /* Redis listens while it loads its file, however long that takes, but has no PONG yet. */}}
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [sh, -c, 'test "$(redis-cli ping)" = PONG']
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            {{- include "batchmill.securityContext" . | nindent 12 }}
            readOnlyRootFilesystem: true
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.redis.size }}}
{{- end }}
