{{- /* What a Secret of this release holds already, or else a new value: root, Secret, key, prefix. */}}
{{- define "batchmill.kept" -}}
{{- $secret := lookup "v1" "Secret" (index . 0).Release.Namespace (index . 1) }}
{{- dig "data" (index . 2) "" $secret | b64dec | default (print (index . 3) (randAlphaNum 40)) }}
{{- end }}

{{- $secrets := dict }}
{{- if not .Values.redis.existingSecret }}
  {{- $name := include "batchmill.redisSecret" . }}
  {{- $password := include "batchmill.kept" (list . $name "password" "") }}
  {{- $url := printf "redis://:%s@%s-redis.%s.svc:6379/0" (urlquery $password | replace "+" "%20") (include "batchmill.name" .) .Release.Namespace }}
  {{- $_ := set $secrets $name (dict "password" $password "url" $url) }}
{{- end }}
{{- if not (or .Values.api.existingSecret .Values.api.allowAnonymous) }}
  {{- $name := include "batchmill.apiSecret" . }}
  {{- $_ := set $secrets $name (dict "keys" (include "batchmill.kept" (list . $name "keys" "default:"))) }}
{{- end }}
{{- /* KubeRay would make a token for each cluster, which Prometheus could not follow. */}}
{{- if not .Values.ray.existingSecret }}
  {{- $name := include "batchmill.raySecret" . }}
  {{- $_ := set $secrets $name (dict "auth_token" (include "batchmill.kept" (list . $name "auth_token" ""))) }}
{{- end }}

{{- range $name, $data := $secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "batchmill.labels" $ | nindent 4 }}
data:
  {{- range $key, $value := $data }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
