apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "batchmill.name" . }}
  labels: {{- include "batchmill.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
