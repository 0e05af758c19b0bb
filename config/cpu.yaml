# A small model, for trying Batchmill without a GPU.
models:
  smollm2:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    defaults: {max_tokens: 256}
