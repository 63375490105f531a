"""CPU time that a simulated engine's thread spends in `schedule` and `update_from_output`."""

import time


def in_turns(engines, batches):
    """Microseconds per step, by engine and batch. The engines take turns at going first."""
    costs, order = {name: [] for name in engines}, list(engines)
    for engine in engines.values():
        engine.call(_start)
    for batch in batches:
        prompts = [arrival.tokens() for arrival in batch]
        for name in order:
            engines[name].generate(prompts, [arrival.output for arrival in batch])
            costs[name].append(engines[name].call(_read))
        order.reverse()
    return costs


def _start(core):
    core.spent, core.worker.steps = 0.0, 0

    def timed(method):
        def call(*args):
            began = time.thread_time()
            result = method(*args)
            core.spent += time.thread_time() - began
            return result

        return call

    for name in ("schedule", "update_from_output"):
        setattr(core.scheduler, name, timed(getattr(core.scheduler, name)))


def _read(core):
    per_step = 1e6 * core.spent / core.worker.steps
    core.spent, core.worker.steps = 0.0, 0
    return per_step
