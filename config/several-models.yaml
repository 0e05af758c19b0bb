# Two models on a machine with four or more GPUs, behind a shared Redis.
redis: redis://queue:6379/0
models:
  large:
    source: Qwen/Qwen3-32B
    engine: {tensor_parallel_size: 2, max_model_len: 32768}
    replicas: {max: 2}
  small:
    source: Qwen/Qwen3-4B
    replicas: {min: 2}
