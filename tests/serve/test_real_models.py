"""Real clients against two real models, one of them a KerasHub preset."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import tritonclient.grpc as grpc_api
import tritonclient.http as http_api
from prometheus_client.parser import text_string_to_metric_families

from examples import demo
from tests.serve.harness import serving
from tests.serve.triton import events, inputs, open_stream, streamed, texts
from tests.support.waiting import wait_until

# The client marks the completions route as deprecated, but gpt2 has no chat template.
pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGS = ["--max-model-len", "512", "--max-num-seqs", "8", "--dtype", "float32"]
MODELS = {
    "chat": {"model": SMOL, "args": ARGS},
    "story": {"model": "keras_hub:hf://openai-community/gpt2", "args": ARGS},
}
BUDGET = 128 << 20
"""Twice the demo's, as float32 takes twice the bytes."""
GREEDY = {"temperature": 0, "max_tokens": 12}
PROMPT = "café 日本語 🙂 café 日本語 🙂 café 日本語 🙂 café"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    env = {"KVCACHED_CPU": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    with serving(folder, MODELS, real=True, env=env, grpc=0, budget=BUDGET) as server:
        assert server.states() == {"chat": "ready", "story": "ready"}, server.output
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def metric(server, name, replica):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    [value] = [s.value for s in samples if s.name == name and s.labels["replica"] == replica]
    return value


@pytest.mark.parametrize("model", MODELS)
def test_the_openai_client_gets_the_same_text_streamed_or_whole(client, model):
    asked = {"model": model, "prompt": "The capital of France is", **GREEDY}
    whole = client.completions.create(**asked).choices[0].text
    parts = [chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)]
    assert whole.strip() and "".join(parts) == whole and len(parts) > 1


def test_chat_responses_messages_and_tokenize_work(server, client):
    question = "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    chat = client.chat.completions.create(model="chat", messages=messages, **GREEDY)
    assert "Paris" in chat.choices[0].message.content
    response = client.responses.create(
        model="chat", input=question, temperature=0, max_output_tokens=16
    )
    assert "Paris" in response.output_text
    message = server.http.post(
        "/v1/messages", json={"model": "chat", "messages": messages} | GREEDY
    )
    assert "Paris" in message.json()["content"][0]["text"]
    tokens = server.http.post("/tokenize", json={"model": "story", "prompt": "Hello"})
    assert tokens.json()["tokens"][-1] == 15496


def test_the_openai_client_sees_the_models_and_the_right_errors(client):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [(n, 512) for n in MODELS]
    with pytest.raises(openai.NotFoundError, match="chat, story"):
        client.completions.create(model="nope", prompt="a")
    with pytest.raises(openai.BadRequestError, match="512"):
        client.completions.create(model="story", prompt="a", max_tokens=600)


def test_sleep_gives_up_the_cache_and_a_request_wakes_the_model(server, client):
    asked = {"model": "story", "prompt": "Once upon a time, " * 30, **GREEDY}
    before = client.completions.create(**asked).choices[0].text
    awake = server.tenants()["story"].used_bytes
    assert server.kvctl("sleep", "story").exit_code == 0
    wait_until(lambda: server.tenants()["story"].used_bytes < awake)
    wait_until(lambda: server.tenants()["story"].cached_bytes == 0)
    wait_until(lambda: server.tenants()["story"].state == "sleeping")
    assert client.completions.create(**asked).choices[0].text == before
    assert server.tenants()["story"].state != "sleeping"
    assert server.states()["story"] == "ready"


@pytest.mark.parametrize("model", MODELS)
def test_tritons_clients_get_the_same_text_as_the_openai_route(server, client, model):
    expected = client.completions.create(model=model, prompt=PROMPT, **GREEDY).choices[0].text
    assert not expected.isascii()
    for api, address in ((grpc_api, server.grpc), (http_api, server.address)):
        with api.InferenceServerClient(address) as triton:
            assert texts(triton.infer(model, inputs(api, PROMPT, GREEDY))) == [PROMPT + expected]
    # Triton's own sample client sends its numbers as text.
    parts = streamed(server.grpc, model, PROMPT, {key: str(n) for key, n in GREEDY.items()})
    assert "".join(text for [text] in parts) == expected and len(parts) > 1
    body = {"text_input": PROMPT, "parameters": GREEDY | {"stream": True}}
    reply = server.http.post(f"/v2/models/{model}/generate_stream", json=body)
    assert "".join(event["text_output"] for event in events(reply)) == expected


def test_the_demos_turns_move_the_budget_between_the_models(server, monkeypatch, capsys):
    monkeypatch.setenv("KVCACHED_DIR", server.env["KVCACHED_DIR"])
    for name, value in {"BUDGET": BUDGET, "DOCUMENTS": 1, "TOKENS": 380}.items():
        monkeypatch.setattr(demo, name, value)
    meter = demo.Meter()
    for name in MODELS:
        demo.take_turn(server.address, name, meter)
    demo.summarize(meter)
    assert "Paris" in capsys.readouterr().out
    assert min(meter.peaks.values()) >= 0.85 * BUDGET and meter.peak_of_sum <= BUDGET


def test_cancelling_a_stream_stops_the_generation(server):
    before = metric(server, "vllm:generation_tokens_total", "chat")
    endless = inputs(grpc_api, "Count:", {"max_tokens": 500, "ignore_eos": True}, stream=True)
    with grpc_api.InferenceServerClient(server.grpc) as triton:
        take = open_stream(triton)
        triton.async_stream_infer("chat", endless)
        assert texts(take())
        triton.stop_stream(cancel_requests=True)
    wait_until(lambda: server.tenants()["chat"].state == "idle", 120)
    assert before < metric(server, "vllm:generation_tokens_total", "chat") < before + 500


@pytest.mark.extended
def test_vllm_bench_serve_works_against_both_models(server, tmp_path):
    def start(model, tokenizer):
        command = [Path(sys.executable).with_name("vllm"), "bench", "serve"]
        command += ["--base-url", server.url, "--served-model-name", model, "--model", tokenizer]
        command += ["--num-prompts", "4", "--random-input-len", "16", "--random-output-len", "4"]
        command += ["--save-result", "--result-filename", tmp_path / f"{model}.json"]
        return subprocess.Popen(command, env=os.environ | {"KVCACHED_CPU": "1"})

    with start("chat", SMOL) as chat, start("story", "openai-community/gpt2") as story:
        assert (chat.wait(), story.wait()) == (0, 0)
    for model in MODELS:
        result = json.loads((tmp_path / f"{model}.json").read_text())
        assert (result["completed"], result["total_output_tokens"]) == (4, 16)
