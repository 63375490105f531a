"""Keeps the steps of a saturated engine even while a neighbour may have to wait for them."""

from typing import Any

SHORTEST = 1024
"""Prompt tokens that a step may always take. Fewer would leave a GPU's matrix units idle."""
HEADROOM, STEPS = 2, 128
"""A step takes at most this many times the mean of about this many."""


class Pace:
    """Requests that queue for memory start in waves, as others finish, and the steps of a wave
    are many times as long as the rest. A neighbour waits several steps for memory. Held to a
    multiple of their mean, the steps get through the same work and none is long. If they all fill
    up, the mean rises, and the cap with it."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        config = scheduler.scheduler_config
        # Otherwise a prompt or an image must fit in one step, and might never do so.
        self._can_split = config.enable_chunked_prefill and not config.disable_chunked_mm_input
        # Recurrent state is saved only at these boundaries, and a chunk must reach the next one.
        self._shortest = max(SHORTEST, scheduler.block_size) + scheduler.prefill_chunk_alignment
        self._step, self._mean = scheduler.current_step, 0.0
        self._uncapped: int | None = None
        self.tokens = 0
        """Scheduled since the last `adjust`."""

    def adjust(self, *, contended: bool, full: bool) -> None:
        """The cap comes once memory is `full`, since a queue that waits only for compute is best
        served in long steps, and stays for as long as memory is `contended`."""
        scheduler = self._scheduler
        if steps := scheduler.current_step - self._step:
            self._mean += (self.tokens / steps - self._mean) * (1 - (1 - 1 / STEPS) ** steps)
            self._step, self.tokens = scheduler.current_step, 0
        if contended and (full or self._uncapped) and self._can_split:
            self._uncapped = self._uncapped or scheduler.max_num_scheduled_tokens
            decodes = len(scheduler.running) * (1 + scheduler.num_spec_tokens)
            cap = max(decodes + self._shortest, int(HEADROOM * self._mean))
            scheduler.max_num_scheduled_tokens = min(cap, self._uncapped)
        elif self._uncapped:
            scheduler.max_num_scheduled_tokens, self._uncapped = self._uncapped, None
