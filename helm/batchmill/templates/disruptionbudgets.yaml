{{- /* Kubernetes can count only `minAvailable` for pods whose owner is a RayCluster. */}}
{{- $budgets := dict }}
{{- with sub (int .Values.api.replicas) 1 }}
  {{- $_ := set $budgets "control" (list . (include "batchmill.controlPods" $)) }}
{{- end }}
{{- if and .Values.redis.bundled .Values.redis.refuseEviction }}
  {{- $_ := set $budgets "redis" (list 1 (include "batchmill.redisPods" (list . "redis"))) }}
{{- end }}
{{- range $name, $budget := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "batchmill.name" $ }}-{{ $name }}
  labels: {{- include "batchmill.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ first $budget }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- last $budget | nindent 6 }}
{{- end }}
