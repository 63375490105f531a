"""The KServe v2 front end, with the tensors of Triton's vLLM backend."""
