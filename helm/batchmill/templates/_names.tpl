{{- define "batchmill.name" -}}
{{- if contains "batchmill" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-batchmill{{ end }}
{{- end }}

{{- define "batchmill.labels" -}}
app.kubernetes.io/name: batchmill
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Without app.kubernetes.io/name: KubeRay sets its own, and its head Service selects by it. */}}
{{- define "batchmill.rayPods" -}}
app.kubernetes.io/part-of: batchmill
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: ray
{{- end }}

{{/* The head, and the further pods for the API and the router. */}}
{{- define "batchmill.controlPods" -}}
{{ include "batchmill.rayPods" . }}
batchmill/control: "true"
{{- end }}

{{/* Takes the root, and `redis` for the queue's or `gcs` for Ray's. */}}
{{- define "batchmill.redisPods" -}}
app.kubernetes.io/part-of: batchmill
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "batchmill.redisSecret" -}}
{{ .Values.redis.existingSecret | default (printf "%s-redis" (include "batchmill.name" .)) }}
{{- end }}

{{- define "batchmill.apiSecret" -}}
{{ .Values.api.existingSecret | default (printf "%s-api" (include "batchmill.name" .)) }}
{{- end }}

{{- define "batchmill.raySecret" -}}
{{ .Values.ray.existingSecret | default (printf "%s-ray" (include "batchmill.name" .)) }}
{{- end }}
