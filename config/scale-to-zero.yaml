# Two models that load when rows come for them. On a single GPU, they take turns.
models:
  large:
    source: Qwen/Qwen3-8B
    engine: {max_model_len: 16384}
    replicas: {min: 0, idle_seconds: 600}
  small:
    source: Qwen/Qwen3-4B
    engine: {max_model_len: 16384}
    replicas: {min: 0}
