# kvctl serve examples/models.yaml
listen: 127.0.0.1:8000
# grpc: 127.0.0.1:8001        # KServe v2; needs the kserve extra
budget: 512MiB                # all KV caches together; leave it out to use the whole device
models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    floor: 64MiB
    args: [--max-model-len, 2048]
  story:
    model: keras_hub:hf://openai-community/gpt2
    sleep_after: 5m
