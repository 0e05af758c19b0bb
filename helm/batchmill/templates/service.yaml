{{- /* KubeRay's own NAME-serve-svc also selects the workers, which have no proxy. */ -}}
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
    {{- include "batchmill.rayPods" . | nindent 4 }}
    ray.io/node-type: head
    {{- /* KubeRay sets this while the proxy has the API's route, in both clusters of an upgrade. */}}
    ray.io/serve: "true"
  ports:
    - {name: http, port: 8000, targetPort: serve}
