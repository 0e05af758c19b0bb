{{- define "batchmill.securityContext" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the values of the head, a worker group or Redis. */}}
{{- define "batchmill.scheduling" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* A Ray pod's template. Takes `root`, `pod` (the values of the head or a group) and `role`,
which is head, control or worker. */}}
{{- define "batchmill.rayPod" -}}
{{- $values := .root.Values }}
{{- $head := eq .role "head" }}
{{- $control := ne .role "worker" }}
{{- $name := include "batchmill.name" .root }}
{{- $tag := $values.image.tag | default .root.Chart.AppVersion | toString }}
{{- $cache := $values.modelCache.existingClaim | default (and $values.modelCache.size (printf "%s-models" $name)) -}}
metadata:
  labels: {{- include (ternary "batchmill.controlPods" "batchmill.rayPods" $control) .root | nindent 4 }}
  {{- with .pod.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ $name }}
  {{- /* Only the autoscaler, beside the head, calls Kubernetes. KubeRay gives it its role. */}}
  automountServiceAccountToken: {{ $head }}
  {{- /* A Service named vllm would otherwise set VLLM_PORT. */}}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ int $values.ray.graceSeconds }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- include "batchmill.scheduling" .pod | indent 2 }}
  {{- if $control }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "batchmill.controlPods" .root | nindent 10 }}
  {{- end }}
  containers:
    - name: ray
      image: {{ .pod.image | default (printf "%s:%s" $values.image.repository $tag) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{- include "batchmill.securityContext" . | nindent 8 }}
      resources: {{- toYaml .pod.resources | nindent 8 }}
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if $head }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
        {{- if $control }}
        - {name: serve, containerPort: 8000}
        {{- end }}
      {{- /* KubeRay's own probe of a worker waits for a Serve proxy, which an idle one lacks. */}}
      {{- $role := .role }}
      {{- range $probe, $failures := dict "startupProbe" 60 "readinessProbe" 6 "livenessProbe" 24 }}
      {{ $probe }}:
        {{- if and (eq $role "control") (eq $probe "readinessProbe") }}
        {{- $failures = 2 }}
        httpGet: {path: /-/healthz, port: 8000}
        {{- else }}
        httpGet: {path: /api/healthz, port: 52365}
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ $failures }}
      {{- end }}
      env:
        - name: BATCHMILL_REDIS_URL
          valueFrom:
            secretKeyRef: {name: {{ include "batchmill.redisSecret" .root | quote }}, key: url}
        {{- if and $control (not $values.api.allowAnonymous) }}
        {{- /* Unlike a variable, a mounted Secret changes while the pod runs. */}}
        - {name: BATCHMILL_API_KEYS_FILE, value: /var/run/batchmill/keys}
        {{- end }}
        {{- with $values.hub.existingSecret }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: token}
        {{- end }}
        {{- if $control }}
        - {name: BATCHMILL_OWNERS_FILE, value: /var/run/batchmill-owners/owners.json}
        {{- end }}
        {{- /* Without it, Serve's proxy holds whole files in memory. */}}
        - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
          value: batchmill_router.api.pacing.proxy_middleware
        {{- /* A proxy keeps its pod for so long after its last replica. A worker's has no callers. */}}
        - {name: RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S, value: {{ ternary "12" "0.1" $control | quote }}}
        {{- if $head }}
        {{- /* Without it, Serve gives up for good on a model whose first three loads fail. */}}
        - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: "1000000"}
        {{- end }}
        {{- /* Without these, a busy node starves Ray's workers, and Ray takes them for dead. */}}
        - {name: RAY_worker_niceness, value: "0"}
        - {name: RAY_worker_register_timeout_seconds, value: "600"}
        - {name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "60"}
        - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "600"}
        {{- /* Without these, calls to a head whose node has gone hang for two minutes, and the new
        head replaces every replica that is in one. */}}
        - {name: RAY_grpc_client_keepalive_time_ms, value: "5000"}
        - {name: RAY_grpc_client_keepalive_timeout_ms, value: "15000"}
        - {name: HF_HOME, value: /cache}
        {{- /* What vLLM compiles stays beside the weights. */}}
        {{- $builds := dict "VLLM_CACHE_ROOT" "/cache/vllm" "TRITON_CACHE_DIR" "/cache/triton" "FLASHINFER_WORKSPACE_BASE" "/cache/flashinfer" }}
        {{- /* Without it, ninja starts a compiler for each core of the node, in the pod's memory. */}}
        {{- $_ := set $builds "MAX_JOBS" (mul 3 (max 1 (.pod.gpus | default 0))) }}
        {{- range $values.env }}{{ $_ := unset $builds .name }}{{ end }}
        {{- range $variable, $value := ternary dict $builds $control }}
        - {name: {{ $variable }}, value: {{ quote $value }}}
        {{- end }}
        {{- /* Without it, SQLite sorts in /var/tmp, which is not on the scratch volume. */}}
        - {name: TMPDIR, value: /tmp}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ int $values.ray.drainSeconds | quote }}}
        - {name: RAY_SERVE_USE_GRPC_BY_DEFAULT, value: "0"}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        {{- /* Without it, the head still reports that statistics are off. */}}
        - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
        {{- with $values.env }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $values.storage.existingSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: cache, mountPath: /cache}
        {{- if $control }}
        - {name: batchmill-owners, mountPath: /var/run/batchmill-owners, readOnly: true}
        {{- end }}
        {{- if and $control (not $values.api.allowAnonymous) }}
        - {name: batchmill-keys, mountPath: /var/run/batchmill, readOnly: true}
        {{- end }}
        {{- if $values.storage.existingClaim }}
        - {name: storage, mountPath: /storage}
        {{- end }}
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: scratch
      {{- .pod.scratch | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    - name: cache
      {{- if $cache }}
      persistentVolumeClaim: {claimName: {{ quote $cache }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- if $control }}
    - name: batchmill-owners
      configMap: {name: {{ $name }}-owners}
    {{- end }}
    {{- if and $control (not $values.api.allowAnonymous) }}
    - name: batchmill-keys
      secret:
        secretName: {{ include "batchmill.apiSecret" .root | quote }}
        items: [{key: keys, path: keys}]
    {{- end }}
    {{- with $values.storage.existingClaim }}
    - name: storage
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* The head's values, as JSON. */}}
{{- define "batchmill.headPod" -}}
{{- $pod := deepCopy . }}
{{- /* As for a group, KubeRay would ignore a change to these alone. */}}
{{- with .tolerations }}
  {{- $_ := set $pod "annotations" (set ($pod.annotations | default dict) "checksum/tolerations" (toJson . | sha256sum)) }}
{{- end }}
{{- toJson $pod }}
{{- end }}

{{/* A group's values with its GPUs and its disk, as JSON. */}}
{{- define "batchmill.workerPod" -}}
{{- $pod := deepCopy . }}
{{- $requests := $pod.resources.requests | default dict }}
{{- if not (or (hasKey $requests "ephemeral-storage") (dig "limits" "ephemeral-storage" "" $pod.resources)) }}
  {{- $_ := set $pod.resources "requests" (set $requests "ephemeral-storage" .disk) }}
{{- end }}
{{- if .gpus }}
  {{- $limits := set ($pod.resources.limits | default dict) .gpuResource .gpus }}
  {{- $_ := set $pod.resources "limits" $limits }}
  {{- $taint := dict "key" .gpuResource "operator" "Exists" "effect" "NoSchedule" }}
  {{- $_ := set $pod "tolerations" (append (.tolerations | default list) $taint) }}
{{- end }}
{{- /* KubeRay ignores a change to these alone, but starts a new cluster for one to an annotation. */}}
{{- $ignored := pick $pod "minPods" "maxPods" "tolerations" | toJson | sha256sum }}
{{- $_ := set $pod "annotations" (set ($pod.annotations | default dict) "checksum/group" $ignored) }}
{{- toJson $pod }}
{{- end }}
