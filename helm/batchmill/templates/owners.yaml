{{- /* Unlike Serve's config, a mounted ConfigMap changes with no replica replaced. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "batchmill.name" . }}-owners
  labels: {{- include "batchmill.labels" . | nindent 4 }}
data:
  owners.json: {{ dict "owners" (.Values.owners | default dict) "retention" (.Values.retention | default nil) | toJson | quote }}
