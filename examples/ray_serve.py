"""Several elastic models on each GPU of a Ray cluster. Ray Serve places them and routes to them.

    python examples/ray_serve.py chat=HuggingFaceTB/SmolLM2-135M-Instruct \\
        story=openai-community/gpt2

Each model's OpenAI API is then at http://127.0.0.1:8000/NAME/v1. Arguments after `--` go to vLLM.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile

import httpx
from ray import serve
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse


@serve.deployment(max_ongoing_requests=256)
class Engine:
    """One `vllm serve`, on the GPU that Ray has chosen."""

    async def __init__(self, name, model, vllm_args):
        self.folder = tempfile.TemporaryDirectory()
        socket = f"{self.folder.name}/socket"
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model]
        self.server = subprocess.Popen(
            [*command, *vllm_args, "--served-model-name", name, "--uds", socket],
            env=os.environ | {"ENABLE_KVCACHED": "true"},
        )
        transport = httpx.AsyncHTTPTransport(uds=socket, limits=httpx.Limits())
        self.client = httpx.AsyncClient(transport=transport, base_url="http://vllm", timeout=None)
        while self.server.poll() is None:
            try:
                return await self.check_health()
            except httpx.HTTPError:
                await asyncio.sleep(0.5)
        raise RuntimeError(f"vllm serve {model} ended with status {self.server.returncode}.")

    async def check_health(self):
        (await self.client.get("/health")).raise_for_status()

    async def __call__(self, request):
        path = request.url.path.removeprefix(request.scope["root_path"])
        call = self.client.build_request(
            request.method,
            path,
            params=request.url.query,
            headers=request.headers.raw,
            content=await request.body(),
        )
        reply = await self.client.send(call, stream=True)
        return StreamingResponse(
            reply.aiter_bytes(),
            reply.status_code,
            media_type=reply.headers.get("content-type"),
            background=BackgroundTask(reply.aclose),
        )

    def __del__(self):
        self.server.terminate()


def main(words):
    ours = words[: words.index("--")] if "--" in words else words
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="NAME=MODEL")
    parser.add_argument("--per-gpu", type=int, default=4, help="as many as have room for weights")
    parser.add_argument("--replicas", type=int, default=1)
    args = parser.parse_args(ours)

    # To Ray the share is only a count of seats. Each engine may use all that the others do not.
    seat = {"num_gpus": 1 / args.per_gpu, "num_cpus": 0}
    engine = Engine.options(num_replicas=args.replicas, ray_actor_options=seat)
    serve.run_many(
        [
            serve.RunTarget(engine.bind(name, model, words[len(ours) + 1 :]), name, f"/{name}")
            for name, _, model in (each.partition("=") for each in args.models)
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
