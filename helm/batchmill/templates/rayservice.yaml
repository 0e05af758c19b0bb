{{- include "batchmill.check" . -}}
{{- /* Only parcels pass through Ray's object store, which would take 30% of a pod's memory. */}}
{{- $objectStoreBytes := mul 512 1024 1024 | toString -}}
{{- /* The inner quotes are for the shell in which KubeRay starts Ray. */}}
{{- $control := dict "num-cpus" "0" "num-gpus" "0" "object-store-memory" $objectStoreBytes "resources" "'{\"batchmill-control\": 1}'" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "batchmill.name" . }}
  labels: {{- include "batchmill.labels" . | nindent 4 }}
spec:
  serveConfigV2: | {{- include "batchmill.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: {{ include "batchmill.raySecret" . | quote }}
    {{- if .Values.ray.faultTolerance }}
    gcsFaultToleranceOptions:
      redisAddress: {{ include "batchmill.name" . }}-gcs.{{ .Release.Namespace }}.svc:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: {{ include "batchmill.raySecret" . | quote }}, key: auth_token}
    {{- end }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ int .Values.ray.idleSeconds }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{- include "batchmill.securityContext" . | nindent 8 }}
      {{- /* Nothing restarts this container, and once it has ended the head is never Ready again. */}}
      command: [/bin/bash, -c, --]
      args:
        - trap exit TERM; while true; do $KUBERAY_GEN_AUTOSCALER_START_CMD & wait $!; sleep 1; done
      resources:
        requests: {cpu: 500m, memory: 512Mi}
        limits: {cpu: 500m, memory: 2Gi}
    headGroupSpec:
      rayStartParams: {{ toJson $control }}
      {{- $head := include "batchmill.headPod" .Values.head | fromJson }}
      template: {{- include "batchmill.rayPod" (dict "root" . "pod" $head "role" "head") | nindent 8 }}
    workerGroupSpecs:
      {{- with sub (int .Values.api.replicas) 1 }}
      - groupName: batchmill-control
        replicas: {{ . }}
        minReplicas: {{ . }}
        maxReplicas: {{ . }}
        rayStartParams: {{ toJson $control }}
        {{- /* KubeRay would ignore a change to the number alone. */}}
        {{- $_ := set $head "annotations" (set (deepCopy ($head.annotations | default dict)) "checksum/group" (toString .)) }}
        template: {{- include "batchmill.rayPod" (dict "root" $ "pod" $head "role" "control") | nindent 10 }}
      {{- end }}
      {{- range $name, $group := include "batchmill.groups" . | fromJson }}
      - groupName: {{ quote $name }}
        replicas: {{ int $group.minPods }}
        minReplicas: {{ int $group.minPods }}
        maxReplicas: {{ int $group.maxPods }}
        priority: {{ int $group.priority }}
        rayStartParams:
          {{- /* Only a replica without GPUs asks Ray for a CPU, and then has the pod to itself. */}}
          num-cpus: {{ if $group.gpus }}"0"{{ else }}"1"{{ end }}
          num-gpus: {{ int $group.gpus | quote }}
          object-store-memory: {{ quote $objectStoreBytes }}
          resources: "'{\"batchmill-group-{{ $name }}\": 1}'"
        {{- $pod := include "batchmill.workerPod" $group | fromJson }}
        template: {{- include "batchmill.rayPod" (dict "root" $ "pod" $pod "role" "worker") | nindent 10 }}
      {{- end }}
