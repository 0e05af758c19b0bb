{{- /* Takes peers and ports. To Kubernetes a rule with no peers means everybody, so it is left out. */}}
{{- define "batchmill.admit" -}}
{{- if first . }}
- from: {{- first . | toYaml | nindent 4 }}
  ports:
    {{- range rest . }}
    - port: {{ . }}
    {{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "batchmill.name" . }}
  labels: {{- include "batchmill.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "batchmill.rayPods" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Ray's processes and Serve's replicas choose their ports as they start. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "batchmill.rayPods" . | nindent 14 }}
    {{- include "batchmill.admit" (list .Values.networkPolicy.api 8000) | indent 4 }}
    {{- include "batchmill.admit" (list .Values.networkPolicy.operator 8000 8265) | indent 4 }}
    {{- include "batchmill.admit" (list .Values.networkPolicy.metrics 8080) | indent 4 }}
{{- $ray := dict "podSelector" (dict "matchLabels" (include "batchmill.rayPods" . | fromYaml)) }}
{{- range $role, $_ := include "batchmill.redises" . | fromJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "batchmill.name" $ }}-{{ $role }}
  labels: {{- include "batchmill.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "batchmill.redisPods" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- $clients := ternary ($.Values.networkPolicy.redis | default list) list (eq $role "redis") }}
    {{- include "batchmill.admit" (list (prepend $clients $ray) 6379) | indent 4 }}
{{- end }}
{{- end }}
