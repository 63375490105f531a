"""Two models behind one endpoint, under one KV budget that is too small for both peaks.

    python examples/demo.py

Each model in turn reads documents until its cache has filled the budget. A fixed split would give
each of them half.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

import kvcached
from kvcached.serve import rendezvous
from kvcached.serve.log import printable
from kvcached.serve.placement import visible_gpus
from kvcached.sizes import GiB, MiB, format_size

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "story": "keras_hub:hf://openai-community/gpt2",
}
ON_GPU = bool(visible_gpus())
# A GPU maps at least 2 MiB for each layer, and reads a thousand times faster.
BUDGET, DOCUMENTS, TOKENS = (4 * GiB, 32, 480) if ON_GPU else (64 * MiB, 1, 190)
GOAL = 0.85
TURN_SECONDS = 300
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

console = Console(highlight=False, markup=False, soft_wrap=True)
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def kvctl_serve(folder):
    """Yields the endpoint's address once both models are ready."""
    args = ["--max-model-len", "512", "--max-num-seqs", "32", "--enforce-eager"]
    models = {
        name: {"model": model, "devices": [0], "args": args} for name, model in MODELS.items()
    }
    file = folder / "models.yaml"
    file.write_text(json.dumps({"listen": 0, "budget": BUDGET, "logs": ".", "models": models}))
    command = [sys.executable, "-c", "from kvcached.cli.kvctl import app; app()", "serve", file]
    # In a group of its own, so that Ctrl-C reaches it once, through us.
    with subprocess.Popen(command, process_group=0) as server:
        try:
            yield await_models(server, file)
        finally:
            server.terminate()


def await_models(server, file):
    while server.poll() is None:
        time.sleep(0.2)
        with suppress(kvcached.KvcachedError):
            status = rendezvous.call(file, "status")
            for engine in status["engines"]:
                if engine["error"]:
                    print(Path(engine["log"]).read_text(errors="replace")[-3000:], file=sys.stderr)
                    sys.exit(engine["error"])
            if status["status"] == "serving":
                return status["listen"]
    sys.exit(f"kvctl serve ended with status {server.returncode}.")


def post(address, path, **body):
    request = urllib.request.Request(
        f"http://{address}/v1/{path}",
        json.dumps({"temperature": 0, **body}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with direct.open(request, timeout=120) as response:
            return json.load(response)["choices"][0]
    except urllib.error.HTTPError as error:
        sys.exit(f"{body['model']} answered {error.code}: {error.read().decode()}")


class Meter:
    """Follows the ledger, and remembers the peaks."""

    def __init__(self):
        self.used = dict.fromkeys(MODELS, 0)
        self.peaks = dict(self.used)
        self.peak_of_sum = 0

    def read(self):
        before = self.used
        self.used = {tenant.ipc: tenant.used_bytes for tenant in kvcached.tenants()}
        if self.used.keys() != MODELS.keys():
            sys.exit("An engine has left the ledger.")
        self.peaks = {name: max(self.peaks[name], self.used[name]) for name in MODELS}
        # Tenants are read one after another, so only what two readings agree on was there at once.
        together = sum(min(before[name], self.used[name]) for name in MODELS)
        self.peak_of_sum = max(self.peak_of_sum, together)

    def __rich__(self):
        table = Table.grid(padding=(0, 2))
        rows = [*self.used.items(), ("both", sum(self.used.values()))]
        for (name, used), colour in zip(rows, ("cyan", "magenta", "white"), strict=False):
            bar = ProgressBar(BUDGET, used, 48, complete_style=colour, finished_style=colour)
            table.add_row(name, bar, f"{format_size(used):>9} of {format_size(BUDGET)}")
        return table

    def __str__(self):
        return "   ".join(
            f"{name} {'#' * round(20 * used / BUDGET):.<20} {format_size(used):>9}"
            for name, used in self.used.items()
        )


def take_turn(address, name, meter):
    def ask(path, **body):
        answer = pool.submit(post, address, path, model=name, **body)
        while not wait([answer], timeout=0.02).done:
            meter.read()
        meter.read()
        return answer.result()

    console.print(f"\n{name} ({MODELS[name]}) gets busy", style="bold")
    with ThreadPoolExecutor(1) as pool:
        # Not a count of rounds: the other model keeps some room for a while after its turn.
        deadline = time.monotonic() + TURN_SECONDS
        while time.monotonic() < deadline:
            documents = [random.choices(range(100, 20_000), k=TOKENS) for _ in range(DOCUMENTS)]
            before = meter.used
            ask("completions", prompt=documents, max_tokens=1)
            if not console.is_terminal and meter.used != before:
                console.print(f"  {meter}")
            if meter.used[name] >= 0.88 * BUDGET:
                break
        if name == "chat":
            prompt = "What is the capital of France?"
            messages = [{"role": "user", "content": prompt}]
            text = ask("chat/completions", messages=messages, max_tokens=24)["message"]["content"]
        else:
            prompt = "Once upon a time, in a small village by the sea,"
            text = ask("completions", prompt=prompt, max_tokens=24)["text"]
    console.print(f"  > {prompt}\n  {name}: {printable(text)}")
    if not text.strip():
        sys.exit(f"{name} gave no text.")


def summarize(meter):
    console.print(f"\nPeaks, under a KV budget of {format_size(BUDGET)}", style="bold")
    for name, peak in [*meter.peaks.items(), ("both at once", meter.peak_of_sum)]:
        console.print(f"  {name:<13}{format_size(peak):>9} {peak / BUDGET:5.0%}")
    if min(meter.peaks.values()) < GOAL * BUDGET:
        sys.exit(f"A model did not reach {GOAL:.0%} of the budget.")
    if meter.peak_of_sum > BUDGET:
        sys.exit("Together the models passed the budget.")
    console.print("Each model had nearly all of the memory when it needed it.\n")


def main():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    device = "GPU" if ON_GPU else "CPU"
    console.print(f"Starting two vLLM servers on the {device}, through `kvctl serve`", style="bold")
    with tempfile.TemporaryDirectory(prefix="kvcached-demo-") as folder:
        for name in ("VLLM_API_KEY", "KVCACHED_FLOOR", "KVCACHED_LIMIT"):
            os.environ.pop(name, None)
        os.environ.update(PRIVATE, KVCACHED_DIR=f"{folder}/ledger")
        with kvctl_serve(Path(folder)) as address:
            meter = Meter()
            with Live(meter, console=console, transient=True):
                for name in MODELS:
                    take_turn(address, name, meter)
            summarize(meter)


if __name__ == "__main__":
    main()
