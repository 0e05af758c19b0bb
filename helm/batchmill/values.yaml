# `image.repository` and `models` are required. docs/deployment.md is the manual.

image:
  # No image is published: build deploy/Dockerfile and push it to a registry of your own.
  repository: ""
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets

# The `models` block of the service config (docs/config.md). Here `replicas.min` defaults to 0.
#   qwen3:
#     source: Qwen/Qwen3-8B
#     engine: {max_model_len: 16384}
#     replicas: {max: 8, idle_seconds: 300}
models: {}

# How long a batch is kept after it ends, such as 7d. Empty keeps it until it is deleted.
retention: ""

# Each owner's rights and quotas, by its key's name. What a name does not set comes from `default`.
#   ops: {admin: true}
#   ada: {weight: 2, max_priority: 10, max_pending_rows: 5000000, tokens_per_day: 2000000000}
#   default: {max_stored_bytes: 50000000000}
owners: {}

# Pods for the replicas, by group. With none given there is one group, `gpu`, with these defaults:
#   gpu:
#     gpus: 1                     # for each pod; a replica's GPUs are all in one pod
#     gpuResource: nvidia.com/gpu # also tolerated as a taint
#     minPods: 0
#     maxPods: 4
#     priority: 0                 # of groups that fit a replica equally well, the highest grows
#     disk: 20Gi                  # of the node's, for weights; 5Gi with modelCache
#     resources:                  # 3 CPUs and 24Gi for each GPU
#       requests: {cpu: 3, memory: 24Gi}
#       limits: {memory: 24Gi}
# A group also takes image, nodeSelector, tolerations, affinity, runtimeClassName,
# priorityClassName and annotations.
workerGroups: {}

# The CPU pods: Ray's head, and the others of `api.replicas`. They run the router and the HTTP API.
head:
  image: ""  # a whole reference, such as that of the smaller CPU image
  resources:
    requests: {cpu: 2, memory: 8Gi, ephemeral-storage: 20Gi}
    limits: {memory: 8Gi}
  scratch: {}  # the volume on which batches are sorted; an emptyDir unless you give another source
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  annotations:  # these keep a node autoscaler from moving the pod to save a node
    karpenter.sh/do-not-disrupt: "true"
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"

api:
  # Each has a pod, of which the head is one. With more than one, the router has a standby.
  replicas: 2
  # Its key `keys` holds NAME:SECRET pairs, separated by commas or newlines. Empty makes one key.
  # A change to it takes effect within about a minute, with no restart.
  existingSecret: ""
  allowAnonymous: false  # no keys: anyone who can reach the API may use it
  maxUploadBytes: 0  # 0 leaves the limit that suits the storage, or Redis
  service:
    type: ClusterIP
    annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}  # raise your controller's limits on body size and time here

redis:
  bundled: true
  # Its key `url` holds the whole URL; for the bundled Redis, `password` must hold the password too.
  # Empty makes a password.
  existingSecret: ""
  # The rest is for the bundled Redis. That of `ray.faultTolerance` shares its image and placement.
  refuseEviction: false  # true blocks the drain of its node until you delete the pod
  image: redis:8.2
  maxMemory: 2gb  # half the memory limit, because rewriting the append-only file forks
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  size: 16Gi
  storageClass: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  annotations:  # these keep a node autoscaler from moving the pod to save a node
    karpenter.sh/do-not-disrupt: "true"
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"

# Where files, rows and results go. With neither `url` nor `existingClaim`, Redis holds them.
storage:
  url: ""  # such as s3://bucket/batchmill
  existingClaim: ""  # a ReadWriteMany claim, in place of `url`
  existingSecret: ""  # each key becomes a variable, such as AWS_ACCESS_KEY_ID

# A ReadWriteMany volume for weights and compiled kernels. Without one, each new pod downloads its
# model to its `disk`, and compiles again.
modelCache:
  size: ""  # such as 500Gi: makes a claim
  storageClass: ""
  existingClaim: ""

hub:
  existingSecret: ""  # its key `token` becomes HF_TOKEN

ray:
  existingSecret: ""  # its key `auth_token` is Ray's token. Empty makes one.
  faultTolerance: true  # keeps Ray's state in a small Redis, so that replicas outlive the head
  idleSeconds: 30  # how long a pod outlives its last replica
  # A replica takes up to 20 s to hand back its rows. Each of these must exceed the one before.
  drainSeconds: 25
  graceSeconds: 40

# For every Ray pod, in Kubernetes' own form.
env: []
volumes: []
volumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
serviceAccount:
  annotations: {}  # such as those that grant a cloud identity

# Who may connect, as NetworkPolicy peers; an empty list means nobody. Egress is not limited.
networkPolicy:
  enabled: true
  api:
    - namespaceSelector: {}
    - ipBlock: {cidr: 0.0.0.0/0}
    - ipBlock: {cidr: "::/0"}
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}
  metrics:
    - namespaceSelector: {}
  redis: []  # clients that use the bundled Redis directly

podMonitor:
  enabled: false
  interval: 30s
  labels: {}  # those that your Prometheus selects by
