{{/* The worker groups with their defaults, as JSON. Helm would merge a group in values.yaml into
the user's. */}}
{{- define "batchmill.groups" -}}
{{- $groups := dict }}
{{- range $name, $given := .Values.workerGroups | default (dict "gpu" dict) }}
  {{- $shares := max 1 (dig "gpus" 1 $given) }}
  {{- $memory := printf "%dGi" (mul 24 $shares) }}
  {{- $resources := dict "requests" (dict "cpu" (mul 3 $shares) "memory" $memory) "limits" (dict "memory" $memory) }}
  {{- $cached := or $.Values.modelCache.size $.Values.modelCache.existingClaim }}
  {{- $disk := ternary "20Gi" "5Gi" (not $cached) }}
  {{- $group := dict "disk" $disk "gpus" 1 "gpuResource" "nvidia.com/gpu" "minPods" 0 "maxPods" 4 "priority" 0 "resources" $resources }}
  {{- range $key, $value := $given }}{{ $_ := set $group $key $value }}{{ end }}
  {{- $_ := set $groups $name $group }}
{{- end }}
{{- toJson $groups }}
{{- end }}

{{/* The application's config. It is JSON, in which users' text cannot be read as anything else. */}}
{{- define "batchmill.serveConfig" -}}
{{- $models := deepCopy .Values.models }}
{{- range $model := $models }}
  {{- $replicas := $model.replicas | default dict }}
  {{- if not $model.endpoint }}
    {{- $_ := set $model "replicas" (set $replicas "min" ($replicas.min | default 0)) }}
  {{- end }}
{{- end }}
{{- $listen := dict "host" "0.0.0.0" "port" 8000 }}
{{- $http := set (deepCopy $listen) "allow_anonymous" .Values.api.allowAnonymous }}
{{- with .Values.api.maxUploadBytes }}{{ $_ := set $http "max_upload_bytes" . }}{{ end }}
{{- $config := dict "models" $models "http" $http }}
{{- with .Values.storage.url }}{{ $_ := set $config "storage" . }}{{ end }}
{{- if .Values.storage.existingClaim }}{{ $_ := set $config "storage" "/storage" }}{{ end }}
{{- $gpus := dict }}
{{- range $name, $group := include "batchmill.groups" . | fromJson }}
  {{- $_ := set $gpus $name (mul $group.gpus $group.maxPods) }}
{{- end }}
{{- $args := dict "config" $config "gpus" $gpus "control_resource" "batchmill-control" "api_replicas" (int .Values.api.replicas) }}
{{- $application := dict "name" "batchmill" "import_path" "batchmill_router.cluster:application" "route_prefix" "/" "args" $args }}
{{- /* Serve cannot put its proxy on some workers alone. The Service leaves those of GPU pods out. */}}
{{- $proxies := ternary "EveryNode" "HeadOnly" (gt (int .Values.api.replicas) 1) }}
{{- dict "proxy_location" $proxies "http_options" $listen "applications" (list $application) | toPrettyJson }}
{{- end }}

{{/* The values of each Redis that the chart runs, as JSON. Ray's GCS has one of its own, because it
exits if a write is refused, and the queue's Redis may be full. */}}
{{- define "batchmill.redises" -}}
{{- $all := dict }}
{{- if .Values.redis.bundled }}
  {{- $password := dict "name" (include "batchmill.redisSecret" .) "key" "password" }}
  {{- $_ := set $all "redis" (set (deepCopy .Values.redis) "password" $password) }}
{{- end }}
{{- if .Values.ray.faultTolerance }}
  {{- $gcs := set (deepCopy .Values.redis) "password" (dict "name" (include "batchmill.raySecret" .) "key" "auth_token") }}
  {{- $resources := dict "requests" (dict "cpu" "100m" "memory" "1Gi") "limits" (dict "memory" "1Gi") }}
  {{- $_ := set $all "gcs" (set (set (set $gcs "resources" $resources) "maxMemory" "512mb") "size" "4Gi") }}
{{- end }}
{{- toJson $all }}
{{- end }}
