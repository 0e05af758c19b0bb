{{- if .Values.modelCache.size -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "batchmill.name" . }}-models
  labels: {{- include "batchmill.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.modelCache.size }}}
{{- end }}
