{{- range $role, $redis := include "batchmill.redises" . | fromJson }}
{{- $name := printf "%s-%s" (include "batchmill.name" $) $role }}
{{- $pods := include "batchmill.redisPods" (list $ $role) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "batchmill.labels" $ | nindent 4 }}
spec:
  selector: {{- $pods | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- /* Its pods get a label of its name and 11 more characters, and a label holds 63. */}}
  name: {{ include "batchmill.name" $ | trunc 46 | trimSuffix "-" }}-{{ $role }}
  labels: {{- include "batchmill.labels" $ | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  {{- if eq $role "gcs" }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  {{- end }}
  selector:
    matchLabels: {{- $pods | nindent 6 }}
  template:
    metadata:
      labels: {{- $pods | nindent 8 }}
      {{- with $redis.annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml $.Values.podSecurityContext | nindent 8 }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- include "batchmill.scheduling" $redis | indent 6 }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          command: [redis-server]
          workingDir: /data
          args: [
            --requirepass, $(REDISCLI_AUTH),
            --appendonly, "yes",
            --save, "",
            --maxmemory-policy, noeviction,
            --maxmemory, {{ quote $redis.maxMemory }}
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {{ toJson $redis.password }}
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
            {{- include "batchmill.securityContext" $ | nindent 12 }}
            readOnlyRootFilesystem: true
          resources: {{- toYaml $redis.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $redis.size }}}
{{- end }}
