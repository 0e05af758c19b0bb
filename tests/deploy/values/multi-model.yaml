image: {repository: registry.example.com/batchmill, tag: "1.10"}
retention: 7d
models:
  small:
    source: Qwen/Qwen3-8B
    aliases: [gpt-4o-mini]
    engine: {kv_cache_memory_bytes: 21474836480, gpu_memory_utilization: 0.85}
    replicas: {min: 1, max: 12}
    defaults:
      seed: 12345678901
      stop: ["\n---\n", "no", "010", "<no value>", "$(HOME)", "a: b # c", "文 '\""]
  org/large-1.5:
    source: Qwen/Qwen3-235B-A22B
    engine: {tensor_parallel_size: 4, pipeline_parallel_size: 2}
    replicas: {max: 2, idle_seconds: 60, group: large}
    profile:
      chat_template: |+
        {% for m in messages %}{{ m.content }}{{ .Release.Name }}
        ---
          {% endfor %}

  tiny:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    replicas: {max: 1, gpus: 0, group: cpu}
workerGroups:
  spot:
    maxPods: 10
    priority: 1
    nodeSelector: {cloud.google.com/gke-spot: "true"}
    tolerations:
      - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
  steady: {minPods: 1, maxPods: 2, annotations: {example.com/team: ml}}
  large:
    gpus: 8
    maxPods: 2
    resources:
      requests: {cpu: 64, memory: 900Gi}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: gpu, operator: In, values: [h100]}]
  cpu: {gpus: 0, maxPods: 1, image: "registry.example.com/batchmill-cpu:1.10"}
head:
  image: registry.example.com/batchmill-cpu:1.10
  nodeSelector: {pool: system}
  scratch:
    ephemeral:
      volumeClaimTemplate:
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 200Gi}}}
redis: {storageClass: fast, nodeSelector: {pool: system}}
storage: {existingClaim: batches}
modelCache: {size: 500Gi, storageClass: shared}
ingress:
  enabled: true
  host: batch.example.com
  className: nginx
  tlsSecret: batch-tls
  annotations: {nginx.ingress.kubernetes.io/proxy-body-size: "0"}
podMonitor: {enabled: true, labels: {release: prometheus}}
networkPolicy:
  redis:
    - podSelector: {matchLabels: {app: etl}}
env:
  - {name: VLLM_LOGGING_LEVEL, value: INFO}
volumes:
  - {name: templates, configMap: {name: templates}}
volumeMounts:
  - {name: templates, mountPath: /templates}
