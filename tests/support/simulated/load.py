"""Requests for simulated engines, and checks of their answers."""

import random
import threading
from contextlib import contextmanager

from .model import VOCABULARY, expected_tokens


def prompts(count, length, seed=0):
    """`length` is a number of tokens, or a range of them."""
    rng = random.Random(seed)
    lengths = [length] if isinstance(length, int) else length
    return [rng.choices(range(VOCABULARY), k=rng.choice(lengths)) for _ in range(count)]


def check(engine, prompt, result, max_tokens):
    assert result.error is None, result.error
    assert result.tokens == expected_tokens(engine.setup.shape, prompt, max_tokens)


def serve(engine, batch, max_tokens=4):
    """Run a batch, and check every token."""
    results = engine.generate(batch, max_tokens)
    for prompt, result in zip(batch, results, strict=True):
        check(engine, prompt, result, max_tokens)
    return results


@contextmanager
def traffic(engine, concurrency, length, max_tokens=32, seed=0):
    """Keep `concurrency` requests open. Yields the results so far, and checks them at the end."""
    results, sent = [], []
    seats, stop = threading.Semaphore(concurrency), threading.Event()

    def done(future):
        if not future.exception():
            results.append(future.result())
        seats.release()

    def feed():
        while not stop.is_set():
            if seats.acquire(timeout=0.05):
                (prompt,) = prompts(1, length, f"{seed}/{len(sent)}")
                (future,) = engine.submit([prompt], max_tokens)
                sent.append((prompt, future))
                future.add_done_callback(done)

    thread = threading.Thread(target=feed)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()
    for prompt, future in sent:
        check(engine, prompt, future.result(120), max_tokens)
