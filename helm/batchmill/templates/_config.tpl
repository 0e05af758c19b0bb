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
  {{- $_ := set $model "replicas" (set $replicas "min" ($replicas.min | default 0)) }}
{{- end }}
{{- $listen := dict "host" "0.0.0.0" "port" 8000 }}
{{- $http := set (deepCopy $listen) "allow_anonymous" .Values.api.allowAnonymous }}
{{- with .Values.api.maxUploadBytes }}{{ $_ := set $http "max_upload_bytes" . }}{{ end }}
{{- $config := dict "models" $models "http" $http }}
{{- with .Values.storage.url }}{{ $_ := set $config "storage" . }}{{ end }}
{{- if .Values.storage.existingClaim }}{{ $_ := set $config "storage" "/storage" }}{{ end }}
{{- with .Values.retention }}{{ $_ := set $config "retention" . }}{{ end }}
{{- $gpus := dict }}
{{- range $name, $group := include "batchmill.groups" . | fromJson }}
  {{- $_ := set $gpus $name (mul $group.gpus $group.maxPods) }}
{{- end }}
{{- $args := dict "config" $config "gpus" $gpus "control_resource" "batchmill-control" }}
{{- $application := dict "name" "batchmill" "import_path" "batchmill_router.cluster:application" "route_prefix" "/" "args" $args }}
{{- /* A proxy on a GPU pod would take uploads with it when the pod goes, and delay its going. */}}
{{- dict "proxy_location" "HeadOnly" "http_options" $listen "applications" (list $application) | toPrettyJson }}
{{- end }}
