# One model on one GPU. The alias lets files that were written for OpenAI run unchanged.
models:
  qwen3:
    source: Qwen/Qwen3-8B
    engine: {max_model_len: 16384}
    aliases: [gpt-4o-mini]
    replicas: {max: 1}
    defaults: {max_tokens: 2048}
