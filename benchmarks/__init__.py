"""Run these from the repository's root: `python -m benchmarks --help`."""

import os

# vLLM reports usage and probes an outside address unless told otherwise.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
