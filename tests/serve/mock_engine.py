"""Stands in for `vllm serve`. What it does is printed, so its log is its record.

A completion echoes the prompt's words. A prompt `hold PATH` stops after its first word until that
file exists. `--weights` makes it a real tenant of a pretend GPU.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import uvloop
from aiohttp import web

GPU_BYTES = 100 << 20


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("command", "model", "--served-model-name", "--uds", "--adapter", "--wait-for"):
        parser.add_argument(flag)
    parser.add_argument("--shared-memory")
    parser.add_argument("--also-port", type=int)
    parser.add_argument("--weights", type=int)
    parser.add_argument("--pace", type=float, default=0)
    parser.add_argument("--stubborn", action="store_true")
    return parser.parse_known_args()[0]


def join_ledger():
    from kvcached.memory.device import Device
    from kvcached.settings import Settings
    from kvcached.sharing.member import Member

    device = Device(os.environ["CUDA_VISIBLE_DEVICES"], None, GPU_BYTES, lambda: GPU_BYTES)

    def acknowledge():
        member.update(applied=member.verdict.command)

    settings = Settings.from_environment()
    member = Member(device, settings, "mock", str(os.getpid()), after=acknowledge)
    member.start()
    return member


async def exists(path):
    while not Path(path).exists():
        await asyncio.sleep(0.01)


class Engine:
    def __init__(self, options):
        self.options, self.asleep, self.running, self.stored = options, False, 0, set()
        self.member = join_ledger() if options.weights else None

    async def claim(self, mebibytes):
        if self.member:
            await asyncio.to_thread(self.member.claim_fixed, mebibytes << 20)

    async def handle(self, request):
        name = self.options.served_model_name
        match request.path:
            case "/health":
                return web.Response()
            case "/v1/models":
                names = filter(None, (name, self.options.adapter))
                return web.json_response({"data": [{"id": each} for each in names]})
            case "/metrics":
                return web.Response(text="# TYPE served_total counter\nserved_total 7\n")
            case "/sleep":
                print(f"sleep with {self.running} running")
                self.asleep = True
                await self.claim(0)
                return web.Response()
            case "/wake_up":
                return await self.wake()
            case "/v1/completions":
                assert not self.asleep
                return await self.complete(request, await request.json())
            case "/v1/realtime" if self.options.model != "keras_hub:m":
                return await self.listen(request)
            case "/v1/responses":
                self.stored.add(f"resp_{os.getpid()}")
            case path if path.startswith("/v1/responses/"):
                if path.split("/")[3] not in self.stored:
                    return web.Response(status=404)
        echo = {"name": name, "pid": os.getpid(), "path": request.path_qs}
        echo |= {"size": len(await request.read()), "headers": dict(request.headers)}
        return web.json_response(echo | {"argv": sys.argv, "env": dict(os.environ)})

    async def listen(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "session.created"})
        async for message in socket:
            if "crash" in (event := message.json()):
                request.transport.abort()
            elif "leave" in event:
                await socket.close(code=1001)
            else:
                await socket.send_json({"name": self.options.served_model_name, "heard": event})
        return socket

    async def wake(self):
        if gate := os.environ.get("WAKE_GATE"):
            await exists(gate)
            if complaint := Path(gate).read_text():
                return web.Response(status=500, text=complaint)
        await self.claim(self.options.weights)
        self.asleep = False
        return web.Response()

    async def complete(self, request, body):
        prompt = body["prompt"]
        if prompt == "refuse":
            error = b'{"error": {"message": "too long", "code": 400}}'
            return web.Response(status=400, body=error, headers={"X-Mock": "yes"})
        words = [json.dumps(body)] if prompt == "settings" else [f" {w}" for w in prompt.split()]
        choices = range(body.get("n", 1))
        self.running += 1
        try:
            if not body.get("stream"):
                await self.hold(prompt)
                texts = [{"index": index, "text": "".join(words)} for index in choices]
                return web.json_response({"choices": texts})
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for count, word in enumerate(words, 1):
                for index in choices:
                    reason = "stop" if count == len(words) else None
                    event = {"choices": [{"index": index, "text": word, "finish_reason": reason}]}
                    await response.write(b"data: %s\n\n" % json.dumps(event).encode())
                await self.hold(prompt)
                await asyncio.sleep(self.options.pace)
            await response.write(b"data: [DONE]\n\n")
            return response
        except asyncio.CancelledError:
            print(f"aborted {prompt}")
            raise
        finally:
            self.running -= 1

    async def hold(self, prompt):
        if prompt.startswith("hold "):
            print(f"began {prompt}")
            await exists(prompt.split()[1])


async def serve(options):
    if options.wait_for:
        await exists(options.wait_for)
    engine = Engine(options)
    await engine.claim(options.weights)
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", engine.handle)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    if options.also_port:
        await web.TCPSite(runner, "127.0.0.1", options.also_port, backlog=2048).start()
    await web.UnixSite(runner, options.uds, backlog=2048).start()
    await asyncio.Event().wait()


def main():
    options = parse()
    if options.model == "broken":
        print("(EngineCore) ValueError: no such \x1b]0;title\x07model")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "600"])
    if options.shared_memory:
        SharedMemory(options.shared_memory, create=True, size=1)
    uvloop.run(serve(options))
