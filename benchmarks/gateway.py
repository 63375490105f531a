"""What the gateway and its KServe front end add to a request, beside vllm-router.

The backend is a mock that answers at once with the prompt's words. All ways to it are measured in
one run, in interleaved rounds.
"""

import asyncio
import json
import resource
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import grpc
import httpx
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.rig.report import Figure, by_column
from kvcached.serve.kserve.tensors import pack
from tests.serve.harness import serving
from tests.support.waiting import wait_until

SENTENCE = "The quick brown fox jumps over the lazy dog. "
SENTENCES = (10, 300, 10_000)
TARGETS = {"gateway": 0.5, "KServe gRPC": 1.0}
"""Milliseconds added, for the shortest prompt."""
WORDS, PACE, STREAMS = [str(number) for number in range(50)], 0.05, 1000


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def router(program, backend):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [program, "--host", "127.0.0.1", "--port", str(port), "--worker-urls", backend]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--policy", "round_robin", "--log-level", "error"]

    def answers():
        with suppress(httpx.TransportError):
            body = {"model": "mock", "prompt": "a"}
            return httpx.post(f"{url}/v1/completions", json=body, trust_env=False).is_success

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(answers, 60)
            yield url
        finally:
            process.kill()


async def latencies(urls, server, prompt, rounds, requests):
    """Milliseconds of each request, one at a time, by round and way."""
    body = json.dumps({"model": "mock", "prompt": prompt}).encode()
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    infer = service_pb2.ModelInferRequest(
        model_name="mock", inputs=[tensor], raw_input_contents=[pack([prompt])]
    )
    async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:

        def over_http(url, data):
            async def call():
                async with session.post(url, data=data) as response:
                    assert b"lazy dog" in await response.read()

            return call

        async def timed(call):
            began = time.perf_counter()
            await call()
            return 1000 * (time.perf_counter() - began)

        with grpc.insecure_channel(server.grpc) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)

            async def over_grpc():
                assert b"lazy dog" in stub.ModelInfer(infer).raw_output_contents[0]

            calls = {way: over_http(f"{url}/v1/completions", body) for way, url in urls.items()}
            inputs = json.dumps({"inputs": [tensor | {"data": [prompt]}]}).encode()
            calls["KServe HTTP"] = over_http(f"{server.url}/v2/models/mock/infer", inputs)
            calls["KServe gRPC"] = over_grpc
            return [
                {way: [await timed(call) for _ in range(requests)] for way, call in calls.items()}
                for _ in range(1 + rounds)
            ][1:]


async def streams(url, count, gate):
    """Hold `count` streams open at once, then let them run. Returns how many arrived whole."""
    words = ["hold", str(gate), *WORDS]
    body = {"model": "mock", "prompt": " ".join(words), "stream": True}
    opened = []

    async def one(session):
        first = b""
        with suppress(aiohttp.ClientError, TimeoutError):
            try:
                response = await session.post(f"{url}/v1/completions", json=body)
                first = await response.content.readline()
            finally:
                opened.append(first)
                if len(opened) == count:
                    gate.touch()
            lines = (first + await response.content.read()).split(b"\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
            return [event["choices"][0]["text"].strip() for event in events] == words
        return False

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=60)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        return sum(await asyncio.gather(*(one(session) for _ in range(count))))


def run(options):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        models = {"mock": {"model": "mock", "args": ["--also-port", port, "--pace", PACE]}}
        server = stack.enter_context(serving(folder, models, grpc=0))
        urls = {"direct": f"http://127.0.0.1:{port}", "gateway": server.url}
        if options.router:
            urls["vllm-router"] = stack.enter_context(router(options.router, urls["direct"]))
        for count in map(int, options.sweep(SENTENCES)):
            prompt, requests = SENTENCE * count, max(10, 2000 // count)
            rounds = uvloop.run(latencies(urls, server, prompt, len(options.seeds(20)), requests))
            medians, point = by_column(rounds, statistics.median), f"{len(prompt):,} bytes"
            yield Figure("Median request, ms", point, medians)
            added = {
                way: [a - b for a, b in zip(times, medians["direct"], strict=True)]
                for way, times in medians.items()
                if way != "direct"
            }
            figure = Figure("Added, ms", point, added)
            for way, target in TARGETS.items():
                figure.require(way, at_most=target if count == SENTENCES[0] else None)
            yield figure
        count = max(1, round(STREAMS * options.scale))
        lost = {
            way: [count - uvloop.run(streams(url, count, folder / f"{way}.gate"))]
            for way, url in urls.items()
        }
        yield Figure("Streams lost", f"of {count:,} at once", lost).require("gateway", at_most=0)
