{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "batchmill.name" . }}
  labels: {{- merge (dict) .Values.podMonitor.labels (include "batchmill.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "batchmill.rayPods" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote .Values.podMonitor.interval }}
      authorization:
        credentials: {name: {{ include "batchmill.raySecret" . | quote }}, key: auth_token}
{{- end }}
