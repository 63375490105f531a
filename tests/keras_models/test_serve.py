"""Presets behind `vllm serve`, with no flags but the address, under one KV budget."""

import functools
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.keras_models import presets

pytestmark = pytest.mark.engine

BUDGET = 16 << 20
BIN = Path(sys.executable).parent


@contextmanager
def serve(preset, socket, env):
    command = [BIN / "vllm", "serve", f"keras_hub:{preset}", "--uds", socket]
    transport = httpx.HTTPTransport(uds=str(socket))
    with (
        subprocess.Popen(command, env=env) as process,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=120) as client,
    ):
        try:
            yield process, client
        finally:
            process.terminate()


def wait_until_healthy(process, client):
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.2)
    pytest.fail(f"The server ended with status {process.returncode}")


@pytest.fixture(scope="module")
def env(cache_env, tmp_path_factory):
    ledger = tmp_path_factory.mktemp("ledger")
    env = {"ENABLE_KVCACHED": "1", "KVCACHED_BUDGET": str(BUDGET), "KVCACHED_DIR": str(ledger)}
    env = os.environ | cache_env | env | {"KVCACHED_CPU": "1"}
    env.pop("KERAS_BACKEND", None)
    return env


@pytest.fixture(scope="module")
def server(in_keras, env, tmp_path_factory):
    """Gives the client of a preset's server, which starts on first use."""
    folder = tmp_path_factory.mktemp("serve")
    with ExitStack() as stack:

        @functools.cache
        def server(name):
            preset = in_keras(presets.save, name, folder)
            variables = env | {"KVCACHED_IPC_NAME": name}
            process, client = stack.enter_context(serve(preset, folder / f"{name}.sock", variables))
            wait_until_healthy(process, client)
            return client

        yield server


def post(client, path, **body):
    return client.post(path, json={"temperature": 0, **body}).raise_for_status()


@pytest.mark.extended
def test_two_keras_models_hand_one_budget_back_and_forth(server, env):
    servers = {name: server(name) for name in ("gpt2", "gemma2")}

    def used():
        listed = subprocess.check_output([BIN / "kvctl", "list", "--json"], env=env)
        return {tenant["ipc"]: tenant["used_bytes"] for tenant in json.loads(listed)}

    def probe(name):
        reply = post(servers[name], "/v1/completions", prompt="the fox", return_token_ids=True)
        return reply.json()["choices"][0]["token_ids"]

    rng, answers = random.Random(0), {name: probe(name) for name in servers}
    for name in [*servers, *servers]:
        for _ in range(20):
            prompts = [rng.choices(range(10, 300), k=240) for _ in range(24)]
            post(servers[name], "/v1/completions", prompt=prompts, max_tokens=2)
            now = used()
            assert sum(now.values()) <= BUDGET
            if now[name] >= 0.85 * BUDGET:
                break
        else:
            pytest.fail(f"{name} never took the budget over: {now}")
        assert probe(name) == answers[name]


def test_the_model_is_listed_under_its_presets_name(server):
    [model] = server("gemma2").get("/v1/models").json()["data"]
    assert model["id"].startswith("keras_hub:") and model["id"].endswith("/gemma2")


def test_a_streamed_structured_chat_answer_is_whole(server):
    schema = {"type": "object", "properties": {"sky": {"enum": ["azul é", "青 🙂"]}}}
    reply = post(
        server("gemma2"),
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Hello there"}],
        structured_outputs={"json": schema | {"required": ["sky"], "additionalProperties": False}},
        # Whitespace is free in JSON, and a random model may never tire of it.
        frequency_penalty=2,
        max_tokens=200,
        stream=True,
    )
    events = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events[:-1]]
    answer = json.loads("".join(delta.get("content") or "" for delta in deltas))
    assert answer["sky"] in schema["properties"]["sky"]["enum"]


def test_chat_stops_at_the_end_of_a_turn(server):
    client = server("gemma2")
    [end] = post(client, "/tokenize", prompt="<end_of_turn>").json()["tokens"][1:]
    messages = [{"role": "user", "content": "Hello there"}]
    reply = post(
        client, "/v1/chat/completions", messages=messages, logit_bias={end: 100}, max_tokens=4
    )
    [choice] = reply.json()["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", end)
    assert not choice["message"]["content"]


@pytest.mark.extended
def test_in_the_example_three_presets_take_the_budget_in_turn(cache_env, ledger):
    command = [sys.executable, Path(__file__).parents[2] / "examples/keras_trio.py"]
    env = os.environ | cache_env | {"KVCACHED_CPU": "1"}
    lines = re.findall(r"KV MiB of 64: (.*)", subprocess.check_output(command, env=env, text=True))
    turns = [[int(each.split()[1]) for each in line.split(", ")] for line in lines]
    assert [used.index(max(used)) for used in turns] == [0, 1, 2]
    assert max(map(sum, turns)) <= 64
