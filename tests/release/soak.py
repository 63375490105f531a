"""Three real engines behind the gateway, under random load, limits, kills and restarts.

    python -m tests.release.soak [--minutes 20] [--seed 0]

It fails on a wrong token, on a failed request to an engine that was not killed, on a budget that is
passed, and on growth in memory, descriptors, threads, processes or ledger files.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

import kvcached
from kvcached.sizes import MiB
from tests.release import footprint
from tests.serve.harness import KVCTL, is_gone, serving
from tests.support.ledger import tenant
from tests.support.private import PRIVATE
from tests.support.remote import remote_process
from tests.support.tiny_models import VOCAB_SIZE, tiny_model
from tests.support.waiting import wait_until

STEADY, *VICTIMS = KINDS = "llama", "mistral", "gemma2"
"""The first is never restarted, so that a leak has the whole run to show."""
ARGS = ["--skip-tokenizer-init", "--max-model-len", "512", "--dtype", "float32", "--enforce-eager"]
BUDGET = 6 * MiB
LIMITS = "3M", "4M", "5M", "none"
"""The longest request takes 2 MiB, so none is refused."""
CLIENTS = 6
WARM_UP = 0.3
"""The share of the run after which nothing may grow."""
NEAR_TIE = 1e-3
"""Batching changes the order of sums, so a token this close to the best logit is right too."""


@dataclass
class Request:
    model: str
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    error: str = ""


def wrong_answers(folder, answers):
    """How many of these (prompt, tokens) are not what transformers would give."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    wrong = 0
    with torch.inference_mode():
        for prompt, tokens in answers:
            ids = torch.tensor([prompt + tokens[:-1]])
            logits = model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0]
            chosen = logits[range(len(tokens)), tokens]
            wrong += not (logits.amax(1) - chosen < NEAR_TIE).all()
    return wrong


class Soak:
    def __init__(self, server, models, seed):
        self.server, self.models, self.rng = server, models, random.Random(seed)
        self.requests, self.events, self.peak = [], Counter(), 0
        self.outages = []
        """The model, the time of its kill, and the time when it served again."""
        self._locks = {name: threading.Lock() for name in KINDS}
        """Held while a model is steered or restarted: commands to a dying engine rightly fail."""
        self._restarts = itertools.cycle(["kill the worker", "reload", "kill the front end"])

    def run_for(self, seconds):
        """Ends with no request in flight and every engine up."""
        done = threading.Event()
        tasks = [self._client] * CLIENTS + [self._steer, self._restart, self._watch_budget]
        with ThreadPoolExecutor(len(tasks)) as pool:
            running = [pool.submit(task, random.Random(self.rng.random()), done) for task in tasks]
            for future in running:
                future.add_done_callback(lambda _: done.set())
            try:
                done.wait(seconds)
            finally:
                done.set()
        for future in running:
            future.result()

    def at_rest(self):
        for name in KINDS:
            _kvctl("wake", name)
            kvcached.trim(name)
        return footprint.measure(self.server, STEADY)

    def failures(self):
        return [request for request in self.requests if request.error and not self._killed(request)]

    def _killed(self, request):
        return any(
            name == request.model and request.began < back and request.ended > killed
            for name, killed, back in self.outages
        )

    def _client(self, rng, done):
        while not done.wait(rng.expovariate(2)):
            # Clients move from model to model together, so that memory must follow them.
            favourite = KINDS[int(time.monotonic() / 7) % len(KINDS)]
            name = favourite if rng.random() < 0.7 else rng.choice(KINDS)
            state = self.server.http.get(f"/v1/models/{name}").json()["state"]
            if state == "starting" and rng.random() < 0.9:
                continue  # Or soon every client would be in its queue.
            document = random.Random(rng.randrange(12)).choices(range(VOCAB_SIZE), k=400)
            question = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 50))
            request = Request(name, document[: rng.randrange(400)] + question)
            count = rng.randint(1, 48)
            try:
                self._stream(request, count, rng.randint(1, count) if rng.random() < 0.1 else None)
            except (httpx.HTTPError, ValueError) as error:
                request.error = repr(error)
            request.ended = time.monotonic()
            self.requests.append(request)

    def _stream(self, request, count, leave_after):
        body = {"model": request.model, "prompt": request.prompt, "max_tokens": count}
        body |= {"temperature": 0, "stream": True, "return_token_ids": True}
        with self.server.http.stream("POST", "/v1/completions", json=body, timeout=600) as response:
            if response.is_error:
                raise ValueError(response.read())
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    if "error" in (event := json.loads(line.removeprefix("data: "))):
                        raise ValueError(line)
                    request.tokens += event["choices"][0]["token_ids"]
                if leave_after and len(request.tokens) >= leave_after:
                    return
        if len(request.tokens) != count:
            raise ValueError(f"{len(request.tokens)} tokens of {count}")

    def _steer(self, rng, done):
        actions = {
            "limit": lambda name: kvcached.set_limit(name, rng.choice(LIMITS)),
            "weight": lambda name: kvcached.set_weight(name, rng.choice([0.5, 1, 4])),
            "trim": kvcached.trim,
            "sleep": lambda name: _kvctl("sleep", name),
            "guest": lambda _: _be_a_guest(done),
        }
        while not done.wait(rng.expovariate(0.5)):
            [action] = rng.choices(list(actions), [6, 1, 1, 1, 1])
            if self._locks[name := rng.choice(KINDS)].acquire(blocking=False):
                try:
                    actions[action](name)
                finally:
                    self._locks[name].release()
                self.events[action] += 1

    def _restart(self, rng, done):
        while not done.wait(rng.uniform(15, 60)):
            name, how = rng.choice(VICTIMS), next(self._restarts)
            with self._locks[name]:
                if how == "reload":
                    self.models[name]["env"] = {"GENERATION": str(rng.random())}
                    self.server.write(self.models)
                    _kvctl("reload")
                else:
                    self._kill(name, worker="worker" in how)
            self.events[how] += 1

    def _kill(self, name, *, worker):
        front_end, killed = self.server.engines()[name]["pid"], time.monotonic()
        family = psutil.Process(front_end).children(recursive=True)
        os.kill(tenant(name).pid if worker else front_end, signal.SIGKILL)

        def is_back():
            time.sleep(0.2)
            engine = self.server.engines()[name]
            return engine["pid"] != front_end and engine["state"] == "ready"

        wait_until(is_back, 600)
        self.outages.append((name, killed, time.monotonic()))
        assert all(map(is_gone, family))

    def _watch_budget(self, rng, done):
        before = {}
        while not done.wait(0.05):
            now = {(each.ipc, each.pid): each.used_bytes for each in kvcached.tenants()}
            # Rows are read one by one, so only what two readings agree on was there at once.
            self.peak = max(self.peak, sum(min(now[key], before.get(key, 0)) for key in now))
            before = now


def _kvctl(*words):
    subprocess.run([KVCTL, *words], check=True, stdout=subprocess.DEVNULL, timeout=600)


def _be_a_guest(done):
    with kvcached.Tenant("guest", "cpu") as tenant, tenant.buffer("1M") as buffer:
        buffer.commit(0, "1M")
        done.wait(1)


def _counts(server, *names):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [
        s for family in families for s in family.samples if s.labels.get("replica") == STEADY
    ]
    return {sample.name: int(sample.value) for sample in samples if sample.name in names}


def soak(folder, seconds, seed):
    """Returns what went wrong, a line each."""
    with remote_process(HF_HUB_DISABLE_PROGRESS_BARS="1") as call:
        paths = {kind: call(tiny_model, kind, folder) for kind in KINDS}
    models = {kind: {"model": str(path), "args": ARGS} for kind, path in paths.items()}
    env = PRIVATE | {"KVCACHED_CPU": "1", "OMP_NUM_THREADS": "1"}
    with (
        serving(folder, models, real=True, env=env, budget=BUDGET) as server,
        mock.patch.dict(os.environ, server.env),
    ):
        run = Soak(server, models, seed)
        run.run_for(seconds * WARM_UP)
        before = run.at_rest()
        run.run_for(seconds * (1 - WARM_UP))
        after = run.at_rest()
        counts = _counts(server, "vllm:num_preemptions_total", "vllm:prefix_cache_hits_total")
        unplanned = server.output.count("Trying again") - len(run.outages)
    problems = [f"{each.model} failed a request: {each.error}" for each in run.failures()]
    problems += footprint.growth(before, after, connections=CLIENTS * (1 + len(KINDS)))
    if unplanned:
        problems.append(f"Engines failed {unplanned} times of their own accord.")
    if run.peak > BUDGET:
        problems.append(f"Tenants held {run.peak} bytes, over the budget of {BUDGET}.")
    with remote_process(HF_HUB_DISABLE_PROGRESS_BARS="1") as call:
        for kind, path in paths.items():
            answers = [(r.prompt, r.tokens) for r in run.requests if r.model == kind and r.tokens]
            wrong = call(wrong_answers, path, answers)
            tokens = sum(len(tokens) for _, tokens in answers)
            print(f"{kind}: {len(answers)} answers with {tokens} tokens, {wrong} wrong")
            if wrong or not answers:
                problems.append(f"{kind} gave {wrong} wrong answers of {len(answers)}.")
    cut_off = sum(bool(each.error) for each in run.requests) - len(run.failures())
    print(f"Requests: {len(run.requests)}, of which a kill ended {cut_off}")
    print("Events:", ", ".join(f"{name} {count}" for name, count in sorted(run.events.items())))
    print(f"Of {STEADY}: {counts}")
    print(f"Peak: {run.peak / BUDGET:.0%} of the budget")
    for key in before:
        print(f"{key}: {before[key]} -> {after[key]}")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="kvcached-soak-"))
    print(f"Logs are in {folder}, and stay there if it fails.", flush=True)
    if problems := soak(folder, 60 * options.minutes, options.seed):
        sys.exit("\n".join(["Failed:", *problems]))
    shutil.rmtree(folder)
    print("Passed.")


if __name__ == "__main__":
    main()
