"""What the gateway adds to a request, beside a direct connection and vllm-router.

    python benchmarks/gateway.py [--router PATH/TO/vllm-router]

The backend is a mock that answers at once, so these are CPU figures of the gateway alone. All ways
to it are measured in one run, in interleaved rounds.
"""

import argparse
import asyncio
import json
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import grpc
import httpx
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

sys.path.insert(0, str(Path(__file__).parents[1]))
from kvcached.serve.kserve.tensors import pack
from tests.serve.harness import serving
from tests.support.waiting import wait_until

PROMPT = "The quick brown fox jumps over the lazy dog. " * 10
WORDS, PACE = [str(number) for number in range(50)], 0.05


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


async def latencies(urls, grpc_address, rounds, requests):
    """Milliseconds of each request, one at a time, by way and round."""
    body = json.dumps({"model": "mock", "prompt": PROMPT}).encode()
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    infer = service_pb2.ModelInferRequest(
        model_name="mock", inputs=[tensor], raw_input_contents=[pack([PROMPT])]
    )
    async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:

        def over_http(url):
            async def call():
                async with session.post(f"{url}/v1/completions", data=body) as response:
                    assert b"lazy dog" in await response.read()

            return call

        with grpc.insecure_channel(grpc_address) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)

            async def over_grpc():
                assert b"lazy dog" in stub.ModelInfer(infer).raw_output_contents[0]

            calls = {way: over_http(url) for way, url in urls.items()} | {
                "gateway, gRPC": over_grpc
            }
            times = {way: [] for way in calls}
            for _ in range(1 + rounds):
                for way, call in calls.items():
                    times[way].append(taken := [])
                    for _ in range(requests):
                        began = time.perf_counter()
                        await call()
                        taken.append(1000 * (time.perf_counter() - began))
    return {way: by_round[1:] for way, by_round in times.items()}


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


def report_latency(times):
    print(f"{'way':<16}{'median ms':>10}{'p99 ms':>9}{'added ms':>10}  added, by round")
    direct = [statistics.median(taken) for taken in times["direct"]]
    for way, by_round in times.items():
        every = [each for taken in by_round for each in taken]
        added = [statistics.median(t) - base for t, base in zip(by_round, direct, strict=True)]
        tail = statistics.quantiles(every, n=100)[98]
        print(
            f"{way:<16}{statistics.median(every):10.3f}{tail:9.3f}"
            f"{statistics.median(added):10.3f}  {min(added):.3f} to {max(added):.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--router", help="the vllm-router program, to measure it too")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--requests", type=int, default=200, help="in each round")
    parser.add_argument("--streams", type=int, default=1000)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        models = {"mock": {"model": "mock", "args": ["--also-port", port, "--pace", PACE]}}
        server = stack.enter_context(serving(folder, models, grpc=0))
        urls = {"direct": f"http://127.0.0.1:{port}", "gateway": server.url}
        if options.router:
            urls["vllm-router"] = stack.enter_context(router(options.router, urls["direct"]))
        print("CPU, mock backend. Targets: under 0.5 ms added, and under 1 ms over gRPC.")
        report_latency(uvloop.run(latencies(urls, server.grpc, options.rounds, options.requests)))
        print(f"\n{options.streams} streams at once, an event every {PACE} s. Target: none lost.")
        for way, url in urls.items():
            began = time.perf_counter()
            whole = uvloop.run(streams(url, options.streams, folder / f"{way}.gate"))
            print(f"{way:<16}{options.streams - whole} lost, {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
