import json

import grpc
import pytest
import tritonclient.grpc as grpc_api
import tritonclient.http as http_api
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.serve.conftest import KEY, TRITON_CONFIG
from tests.serve.triton import events, inputs, is_final, open_stream, streamed, texts
from tests.support.waiting import wait_until

TEXT = "naïve 日本語 🙂"
SUPPLIED = text_format.Parse(TRITON_CONFIG, model_config_pb2.ModelConfig())


def auth():
    """Afresh each time, since Triton's HTTP client writes into it."""
    return {"authorization": f"Bearer {KEY}"}


@pytest.fixture(params=[grpc_api, http_api], ids=["grpc", "http"])
def api(request):
    return request.param


@pytest.fixture
def client(api, shared):
    with api.InferenceServerClient(shared.grpc if api is grpc_api else shared.address) as client:
        yield client


@pytest.fixture
def rpc(shared):
    with grpc_api.InferenceServerClient(shared.grpc) as client:
        yield client


@pytest.fixture
def bare_infer(shared):
    with grpc.insecure_channel(shared.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield lambda **fields: stub.ModelInfer(
            service_pb2.ModelInferRequest(model_name="one", **fields), metadata=[*auth().items()]
        )


def tensor(name="text_input", datatype="BYTES", shape=(1,), **fields):
    return {"name": name, "datatype": datatype, "shape": shape, **fields}


def as_dict(answer):
    if isinstance(answer, dict):
        return answer
    return json_format.MessageToDict(answer, preserving_proto_field_name=True)


def test_the_server_and_its_models_report_their_health(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("one", "1", headers=auth())
    assert not client.is_model_ready("nope", headers=auth())
    assert as_dict(client.get_server_metadata(headers=auth()))["name"] == "kvcached"


def test_the_default_config_has_the_tensors_of_tritons_vllm_backend(rpc):
    config = rpc.get_model_config("one", headers=auth()).config
    assert (config.name, config.model_transaction_policy.decoupled) == ("one", True)
    metadata = rpc.get_model_metadata("one", headers=auth())
    assert [(t.name, t.datatype, t.shape) for t in (*metadata.inputs, *metadata.outputs)] == [
        ("text_input", "BYTES", [1]),
        ("stream", "BOOL", [1]),
        ("sampling_parameters", "BYTES", [1]),
        ("exclude_input_in_output", "BOOL", [1]),
        ("text_output", "BYTES", [-1]),
    ]


def test_a_supplied_config_comes_back_equal_field_for_field(api, client, shared):
    answer = client.get_model_config("org/batched", headers=auth())
    if api is http_api:
        assert answer["input"][0]["dims"] == [-1]
        assert json_format.ParseDict(answer, model_config_pb2.ModelConfig()) == SUPPLIED
    else:
        assert answer.config == SUPPLIED
    assert "org/batched: its Triton config says 'other'" in shared.output


def test_metadata_and_shapes_follow_a_supplied_config(api, client):
    metadata = as_dict(client.get_model_metadata("org/batched", headers=auth()))
    shapes = {each["name"]: list(map(int, each["shape"])) for each in metadata["inputs"]}
    assert shapes == {"text_input": [-1, -1], "stream": [-1, 1]}
    result = client.infer("org/batched", inputs(api, "a", shape=(1, 1)), headers=auth())
    assert result.as_numpy("text_output").shape == (1, 1)


def test_the_prompt_leads_the_output_unless_it_is_excluded(api, client):
    assert texts(client.infer("one", inputs(api, TEXT), headers=auth())) == [f"{TEXT} {TEXT}"]
    excluded = inputs(api, TEXT, {"n": "2"}, exclude_input_in_output=True)
    assert texts(client.infer("one", excluded, headers=auth())) == [f" {TEXT}"] * 2


def test_the_sampling_tensor_replaces_the_requests_parameters(api, client):
    def sent(sampling):
        asked = inputs(api, "settings", sampling, exclude_input_in_output=True)
        result = client.infer("one", asked, parameters={"seed": 3}, timeout=10**8, headers=auth())
        return json.loads(texts(result)[0])

    base = {"model": "one", "prompt": "settings", "stream": False}
    assert sent(None) == base | {"seed": 3}
    assert sent({"top_k": 2, "lora_name": "one-lora"}) == base | {"top_k": 2, "model": "one-lora"}


def test_typed_contents_work_over_grpc(bare_infer):
    prompt = tensor(contents={"bytes_contents": [TEXT.encode()]})
    flag = tensor("exclude_input_in_output", "BOOL", contents={"bool_contents": [True]})
    response = bare_infer(id="7", inputs=[prompt, flag])
    assert (response.id, texts(grpc_api.InferResult(response))) == ("7", [f" {TEXT}"])


def test_json_contents_work_over_http(shared):
    asked = inputs(http_api, TEXT, options={"binary_data": False}, exclude_input_in_output=True)
    outputs = [http_api.InferRequestedOutput("text_output", binary_data=False)]
    with http_api.InferenceServerClient(shared.address) as client:
        result = client.infer("one", asked, "1", outputs, headers=auth())
    assert result.get_output("text_output")["data"] == [f" {TEXT}"]


def test_a_stream_gives_each_choices_new_text_and_marks_its_last_response(shared):
    parts = streamed(shared.grpc, "one", "a b", {"n": 2}, auth())
    assert parts == [[" a", ""], ["", " a"], [" b", ""], ["", " b"]]


def test_generate_and_generate_stream_take_inputs_as_properties(shared):
    body = {"id": "7", "text_input": TEXT, "parameters": {"stream": False, "temperature": 0}}
    assert shared.http.post("/v2/models/one/versions/1/generate", json=body).json() == {
        "id": "7",
        "model_name": "one",
        "model_version": "1",
        "text_output": f"{TEXT} {TEXT}",
    }
    body = {"text_input": TEXT, "stream": True}
    reply = shared.http.post("/v2/models/org/batched/generate_stream", json=body)
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert [event["text_output"] for event in events(reply)] == [" naïve", " 日本語", " 🙂"]


def test_requests_on_one_stream_run_side_by_side_and_cancelling_it_ends_them(shared, rpc, tmp_path):
    take = open_stream(rpc, auth())
    rpc.async_stream_infer("one", inputs(grpc_api, f"hold {tmp_path}/gate", stream=True))
    assert texts(take()) == [" hold"]
    rpc.async_stream_infer("one", inputs(grpc_api, "a", stream=True, exclude_input_in_output=False))
    assert "exclude_input_in_output" in str(take())
    rpc.async_stream_infer("one", inputs(grpc_api, "a"), request_id="third")
    assert is_final(result := take()) and result.get_response().id == "third"
    rpc.stop_stream(cancel_requests=True)
    wait_until(lambda: f"aborted hold {tmp_path}" in shared.log("one"))


def test_leaving_generate_stream_cancels_the_generation(shared, tmp_path):
    body = {"text_input": f"hold {tmp_path}/gate", "stream": True}
    with shared.http.stream("POST", "/v2/models/one/generate_stream", json=body) as reply:
        assert " hold" in next(reply.iter_lines())
    wait_until(lambda: f"aborted hold {tmp_path}" in shared.log("one"))


def test_a_stream_reports_a_status_when_the_client_asks_for_one(rpc):
    take = open_stream(rpc, auth() | {"triton_grpc_error": "true"})
    rpc.async_stream_infer("nope", inputs(grpc_api, "a"))
    assert take().status() == "StatusCode.NOT_FOUND"


def test_a_stream_needs_a_key(rpc):
    assert open_stream(rpc)().status() == "StatusCode.UNAUTHENTICATED"


def test_a_request_wakes_its_model(shared, rpc):
    assert shared.kvctl("sleep", "one").exit_code == 0
    assert rpc.is_model_ready("one", headers=auth())
    assert texts(rpc.infer("one", inputs(grpc_api, "a"), headers=auth())) == ["a a"]


@pytest.mark.parametrize(
    ("asked", "call", "code", "status"),
    [
        ({}, {"model_name": "nope"}, "NOT_FOUND", 404),
        ({}, {"model_version": "2"}, "NOT_FOUND", 404),
        ({}, {"headers": None}, "UNAUTHENTICATED", 401),
        ({"prompt": "x" * (9 << 19)}, {}, "RESOURCE_EXHAUSTED", 413),
        ({"prompt": "refuse"}, {}, "INVALID_ARGUMENT", 400),
        ({"prompt": None, "stream": False}, {}, "INVALID_ARGUMENT", 400),
        ({"prompt": None, "text_input": True}, {}, "INVALID_ARGUMENT", 400),
        ({"prompt": b"\xff"}, {}, "INVALID_ARGUMENT", 400),
        ({"shape": (2,)}, {}, "INVALID_ARGUMENT", 400),
        ({"shape": (1, 1)}, {}, "INVALID_ARGUMENT", 400),
        ({"image": True}, {}, "INVALID_ARGUMENT", 400),
        ({"stream": True}, {}, "INVALID_ARGUMENT", 400),
        ({"sampling": [1]}, {}, "INVALID_ARGUMENT", 400),
        ({"sampling": {"n": 0}}, {}, "INVALID_ARGUMENT", 400),
        ({"sampling": {"temprature": 0}}, {}, "INVALID_ARGUMENT", 400),
    ],
)
def test_a_bad_request_gets_its_proper_status(api, client, asked, call, code, status):
    call = {"model_name": "one", "headers": auth()} | call
    with pytest.raises(InferenceServerException) as caught:
        client.infer(inputs=inputs(api, **{"prompt": "a"} | asked), **call)
    assert caught.value.status() == (f"StatusCode.{code}" if api is grpc_api else str(status))


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": [tensor()]},
        {"inputs": [tensor(shape=[-1])], "raw_input_contents": [b"\1\0\0\0a"]},
        {"inputs": [tensor()], "raw_input_contents": [b"\x09\0\0\0a"]},
        {"inputs": [tensor()], "raw_input_contents": [b"a"]},
        {"inputs": [tensor()], "raw_input_contents": [b"\0\0\0\0"] * 2},
        {"inputs": [tensor()] * 2, "raw_input_contents": [b"\0\0\0\0"] * 2},
        {"inputs": [tensor()], "raw_input_contents": [b"\0\0\0\0"], "outputs": [{"name": "x"}]},
    ],
)
def test_malformed_tensors_are_invalid_arguments(bare_infer, fields):
    with pytest.raises(grpc.RpcError) as caught:
        bare_infer(**fields)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("route", ["infer", "generate", "generate_stream"])
@pytest.mark.parametrize("body", [b"{", b"[]", b"{}", b'{"text_input": 1}', b'{"parameters": 1}'])
def test_malformed_json_gets_a_400_in_kserves_form(shared, route, body):
    reply = shared.http.post(f"/v2/models/one/{route}", content=body)
    assert reply.status_code == 400 and isinstance(reply.json()["error"], str)
