"""The tests of vLLM's `tests/v1/core` that do not pass on kvcached, and why. All others must."""

REASONS = {
    "test_prefix_caching::test_hisparse_streaming_resume_under_pressure": (
        "kvcached refuses HiSparse at start. Its estimate of a request's size would count the "
        "blocks that HiSparse keeps in host memory."
    ),
    "test_hybrid_prefix_cache_hit_rate::test_prefix_cache_hit_rate": (
        "It serves Qwen3.5 with its trained draft head, which takes a GPU and the model hub. "
        "It fails on stock vLLM in the same way."
    ),
}
