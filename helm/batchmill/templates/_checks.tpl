{{/* Refuses values that would install and then never work. */}}
{{- define "batchmill.check" -}}
{{- $name := include "batchmill.name" . }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,46}$" $name) }}
  {{- fail (printf "KubeRay cannot use the name %s: it takes a letter and then up to 46 letters, digits or hyphens. Choose another release name." $name) }}
{{- end }}
{{- if not .Values.image.repository }}
  {{- fail "Set image.repository. No image is published: build deploy/Dockerfile and push it to your registry." }}
{{- end }}
{{- if not (has (typeOf .Values.image.tag) (list "string" "int64" "<nil>")) }}
  {{- fail "Put image.tag in quotes: YAML has read it as a number, and 1.0 would become 1." }}
{{- end }}
{{- if not .Values.models }}
  {{- fail "Name a model, as in --set models.qwen3.source=Qwen/Qwen3-8B" }}
{{- end }}
{{- if not (or .Values.redis.bundled .Values.redis.existingSecret) }}
  {{- fail "Without the bundled Redis, set redis.existingSecret to a Secret whose key `url` names yours." }}
{{- end }}
{{- if and .Values.api.allowAnonymous .Values.api.existingSecret }}
  {{- fail "api.allowAnonymous turns keys off, and api.existingSecret names some. Set only one." }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
  {{- fail "An Ingress needs ingress.host." }}
{{- end }}
{{- if not (and (lt 20 (int .Values.ray.drainSeconds)) (lt (int .Values.ray.drainSeconds) (int .Values.ray.graceSeconds))) }}
  {{- fail "A replica needs 20 s to hand back its rows: keep 20 < ray.drainSeconds < ray.graceSeconds." }}
{{- end }}
{{- if and (gt (int .Values.api.replicas) 1) (.Values.head.scratch).persistentVolumeClaim }}
  {{- fail "Each of the api.replicas pods needs a head.scratch of its own. Use an `ephemeral` volume in place of a claim, or set api.replicas to 1." }}
{{- end }}
{{- if and .Values.modelCache.size .Values.modelCache.existingClaim }}
  {{- fail "Set only one of modelCache.size and modelCache.existingClaim." }}
{{- end }}
{{- with .Values.storage }}
  {{- if and .url .existingClaim }}
    {{- fail "Set only one of storage.url and storage.existingClaim." }}
  {{- else if and .url (or (not (contains "://" .url)) (hasPrefix "file:" .url)) }}
    {{- fail "storage.url names a folder, which pods do not share. Give a URL such as s3://bucket/batchmill, or storage.existingClaim." }}
  {{- else if regexMatch "://[^/]*:[^/]*@|\\?" .url }}
    {{- fail "storage.url has a password or a query, which anyone who can read the RayService would see. Put credentials in storage.existingSecret." }}
  {{- end }}
{{- end }}
{{- include "batchmill.checkModels" . }}
{{- include "batchmill.checkGpus" . }}
{{- end }}

{{- define "batchmill.checkModels" -}}
{{- $taken := dict }}
{{- range $name, $model := .Values.models }}
  {{- range concat (list $name) ($model.aliases | default list) (keys ($model.adapters | default dict)) }}
    {{- if hasKey $taken . }}{{ fail (printf "The name %s is used twice among models, aliases and adapters." .) }}{{ end }}
    {{- $_ := set $taken . true }}
  {{- end }}
  {{- if kindIs "string" ($model.engine).hf_token }}
    {{- fail (printf "models.%s.engine.hf_token would be readable in the RayService. Put it in hub.existingSecret." $name) }}
  {{- end }}
  {{- if regexMatch "@|[?#]" (join " " (($model.endpoint).urls | default list)) }}
    {{- fail (printf "models.%s.endpoint.urls has a password or a query, which would be readable in the RayService. Use endpoint.key_variable." $name) }}
  {{- end }}
  {{- if and ($model.replicas).max (gt (int $model.replicas.min) (int $model.replicas.max)) }}
    {{- fail (printf "models.%s.replicas: min is above max." $name) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Each replica must fit a pod, and each model must be able to run beside the others' minimums. */}}
{{- define "batchmill.checkGpus" -}}
{{- $groups := include "batchmill.groups" . | fromJson }}
{{- /* GPUs by group, and under "" in all. */}}
{{- $spare := dict "" 0 }}
{{- range $name, $group := $groups }}
  {{- if gt (int $group.minPods) (int $group.maxPods) }}
    {{- fail (printf "workerGroups.%s: minPods is above maxPods, which is %d." $name (int $group.maxPods)) }}
  {{- end }}
  {{- $most := mul $group.gpus $group.maxPods }}
  {{- $_ := set (set $spare $name $most) "" (add (get $spare "") $most) }}
{{- end }}

{{- $needs := list }}
{{- range $name, $model := .Values.models }}
  {{- $engine := $model.engine | default dict }}
  {{- $replicas := $model.replicas | default dict }}
  {{- $gpus := mul ($engine.tensor_parallel_size | default 1) ($engine.pipeline_parallel_size | default 1) ($engine.prefill_context_parallel_size | default 1) ($engine.data_parallel_size | default 1) }}
  {{- if and $replicas.gpus (lt (int $replicas.gpus) $gpus) }}
    {{- fail (printf "models.%s.replicas.gpus is below the %d that its parallel sizes need." $name $gpus) }}
  {{- end }}
  {{- if not (kindIs "invalid" $replicas.gpus) }}{{ $gpus = int $replicas.gpus }}{{ end }}
  {{- if $model.endpoint }}{{ $gpus = 0 }}{{ end }}

  {{- $group := $replicas.group | default "" }}
  {{- if not (hasKey $spare $group) }}
    {{- fail (printf "models.%s.replicas.group is %s, and the worker groups are: %s." $name $group (keys $groups | sortAlpha | join ", ")) }}
  {{- end }}
  {{- $fits := not (empty $model.endpoint) }}
  {{- range ternary (pick $groups $group) $groups (ne $group "") }}
    {{- $fits = or $fits (ternary (ge (int .gpus) $gpus) (not .gpus) (gt $gpus 0)) }}
  {{- end }}
  {{- if and (not $fits) $gpus }}
    {{- fail (printf "A replica of models.%s needs %d GPUs in one pod. Set workerGroups.%s.gpus to at least that." $name $gpus ($group | default (keys $groups | sortAlpha | first))) }}
  {{- else if not $fits }}
    {{- fail (printf "models.%s takes no GPU, so it needs a worker group with `gpus: 0` and a CPU image." $name) }}
  {{- end }}

  {{- range list "" $group | uniq }}
    {{- $_ := set $spare . (sub (get $spare .) (mul $gpus ($replicas.min | default 0))) }}
    {{- $needs = append $needs (dict "model" $name "pool" . "gpus" (ternary 0 $gpus (gt (int $replicas.min) 0))) }}
  {{- end }}
{{- end }}

{{- range $needs }}
  {{- if lt (get $spare .pool) .gpus }}
    {{- fail (printf "Once every model has its replicas.min, too few GPUs are left for models.%s. Raise maxPods, or lower a minimum." .model) }}
  {{- end }}
{{- end }}
{{- end }}
