{{- /* KubeRay's own NAME-serve-svc also selects the GPU pods, which would take uploads with them as they go. */ -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "batchmill.name" . }}
  labels: {{- include "batchmill.labels" . | nindent 4 }}
  {{- with .Values.api.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.api.service.type }}
  selector:
    {{- include "batchmill.controlPods" . | nindent 4 }}
    {{- /* KubeRay gives a head this while its proxy has the API's route, in both clusters of an upgrade. */}}
    ray.io/serve: "true"
  ports:
    - {name: http, port: 8000, targetPort: serve}
