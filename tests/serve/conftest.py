import pytest

from tests.serve.harness import serving

KEY = "s3cret"
TRITON_CONFIG = """
name: "other"
backend: "vllm"
max_batch_size: 4
model_transaction_policy { decoupled: true }
input [
  { name: "text_input" data_type: TYPE_STRING dims: [ -1 ] },
  { name: "stream" data_type: TYPE_BOOL dims: [ 1 ] optional: true }
]
output [ { name: "text_output" data_type: TYPE_STRING dims: [ 1 ] } ]
instance_group [ { count: 1 kind: KIND_MODEL } ]
dynamic_batching { max_queue_delay_microseconds: 100 }
parameters { key: "note" value: { string_value: "café" } }
"""


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    """One server over mock engines, for the tests that leave it as it was."""
    folder = tmp_path_factory.mktemp("shared")
    (folder / "batched.pbtxt").write_text(TRITON_CONFIG, encoding="utf-8")
    models = {
        "one": {"model": "m", "args": ["--adapter", "one-lora", "$(touch pwned); `id`"]},
        "pair": {"model": "m", "replicas": 2},
        "org/batched": {"model": "keras_hub:m", "triton_config": "batched.pbtxt"},
    }
    with serving(folder, models, grpc=0, api_keys=[KEY], max_body="4MiB") as server:
        yield server
