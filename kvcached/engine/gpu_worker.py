"""The adapter for vLLM's GPU worker."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from vllm.multimodal.gpu_ipc_memory import reserve_mm_ipc_gpu_memory
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker import extensible_kv_cache as stock

from kvcached.engine import seams
from kvcached.engine.gpu_buffer import GpuBuffer
from kvcached.engine.messages import Shrink
from kvcached.engine.worker import ElasticWorker
from kvcached.errors import OutOfMemory, Unsupported
from kvcached.memory.device import Device, cuda_device
from kvcached.sizes import GiB, MiB

CONTEXT_BYTES = 512 * MiB
"""Assumed of a context and its libraries when planning. The ledger counts what they really take."""
UPDATE_PATIENCE = 3.0
"""Seconds to wait for room for a weight update, during which our own cache cannot give way."""


class GpuWorker(ElasticWorker):
    _kvcached_asleep_bytes = 0
    _kvcached_has_layers = True

    def init_device(self) -> None:
        with self._kvcached_alone():
            super().init_device()
        self._kvcached_stream = current_stream()
        self._kvcached_cap_torch_for_start()

    def get_kv_cache_layer_configs(self) -> Any:
        layers = super().get_kv_cache_layer_configs()
        self._kvcached_has_layers = bool(layers)
        return layers

    def disable_extensible_kv_cache(self) -> None:
        if self._kvcached_has_layers:
            raise Unsupported(
                "kvcached builds on vLLM's extensible KV cache, which vLLM cannot use here "
                "(its warning above says why). Unset ENABLE_KVCACHED."
            )
        # vLLM is about to insist that most of the device is free, for a cache it will not have.
        self.cache_config.enable_extensible_kv_cache = False

    def determine_available_memory(self) -> int:
        self._kvcached_cap_torch_for_start()
        with self._kvcached_alone():
            return self._kvcached_plannable(super().determine_available_memory())

    def compile_or_warm_up_model(self) -> Any:
        if not self.kvcached_active:
            return super().compile_or_warm_up_model()
        self._kvcached_cap_torch_for_start()
        state = self.model_runner.model_state
        logits = state.compute_sample_logits

        def finite_logits(hidden_states: torch.Tensor) -> torch.Tensor:
            # Recurrent layers skip the null block, and NaN can be sampled as a token out of range.
            return logits(hidden_states).nan_to_num_()

        with self._kvcached_alone(), seams.replaced(state, "compute_sample_logits", finite_logits):
            times = super().compile_or_warm_up_model()
        self._kvcached_settle()
        return times

    def extend_kv_cache(self, num_blocks: int) -> None:
        cache = self.model_runner.extensible_kv_cache
        cache.buffer.serving = True

        def within_what_is_backed(profile: Callable[..., None], runner: Any) -> None:
            with seams.replaced(cache, "num_committed_blocks", self.kvcached_rank.backing.ready):
                profile(runner)
            self._kvcached_start_clean()

        with (
            seams.GPU_BIND.wrapped(self._kvcached_bind),
            seams.PROFILE_VERIFICATION.wrapped(within_what_is_backed),
        ):
            super().extend_kv_cache(num_blocks)

    def sleep(self, level: int = 1) -> None:
        if not self.kvcached_active:
            super().sleep(level)
            return
        from vllm.device_allocator.cumem import CuMemAllocator

        with self._kvcached_alone():
            super().sleep(level)
        # Torch goes on counting what this allocator has unmapped.
        allocator = CuMemAllocator.instance
        self._kvcached_asleep_bytes = allocator.get_current_usage() if allocator else 0
        self.kvcached_rank.set_state("sleeping")
        self.kvcached_rank.member.claim_fixed(self._kvcached_resident())

    def wake_up(self, tags: list[str] | None = None) -> None:
        if not self.kvcached_active:
            super().wake_up(tags)
            return
        rank = self.kvcached_rank
        rank.member.claim_fixed(self._kvcached_fixed)
        rank.set_state("waking")
        try:
            super().wake_up(tags)
            if tags is None or "weights" in tags:
                self._kvcached_asleep_bytes = 0
        finally:
            asleep = self._kvcached_asleep_bytes or not rank.backed_bytes
            rank.set_state("sleeping" if asleep else None)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with seams.WEIGHT_UPDATE.wrapped(self._kvcached_room_for_update):
            super().reload_weights(*args, **kwargs)

    def _start_weight_update(self, *args: Any, **kwargs: Any) -> None:
        with seams.WEIGHT_UPDATE.wrapped(self._kvcached_room_for_update):
            super()._start_weight_update(*args, **kwargs)

    @contextmanager
    def _kvcached_room_for_update(
        self, lend: Callable[..., Any], cache: Any, model: Any, **options: Any
    ) -> Iterator[None]:
        if cache is None:
            yield
            return
        member = self.kvcached_rank.member
        usual = member.row.fixed
        extra = stock.WEIGHT_UPDATE_PEAK_LAYER_FACTOR * stock.max_layer_reload_bytes(model)
        # Without the claim, vLLM judges by what is free, and says what to do if that is too little.
        with suppress(OutOfMemory):
            member.claim_fixed(usual + extra, UPDATE_PATIENCE)
        try:
            with lend(cache, model, **options):
                yield
        finally:
            member.claim_fixed(usual, member.timeout)

    def _kvcached_device(self) -> Device:
        # As vLLM is about to choose it. We must know first, to claim before there is a context.
        parallel = self.parallel_config
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        index = parallel.get_local_gpu_index(self.local_rank)
        self._kvcached_ordinal = current_platform.logical_device_id_to_visible_device_id(index)
        return cuda_device(self._kvcached_ordinal)

    def _kvcached_allowance(self, weight_bytes: int) -> int:
        return max(2 * GiB, self.kvcached_rank.member.device.total_bytes // 10)

    def _kvcached_resident(self) -> int:
        reserved = torch.accelerator.memory_reserved(self._kvcached_ordinal)
        return max(0, reserved - self._kvcached_asleep_bytes)

    def _kvcached_allocate(self, planned: Any, padded: Any) -> None:
        if torch.accelerator.current_device_index() != self._kvcached_ordinal:
            raise Unsupported(f"{type(self).__name__} chose another GPU than vLLM's own would.")
        buffer = GpuBuffer(self.kvcached_rank, self.device)
        with (
            self._kvcached_alone(),
            seams.GPU_BUFFER.wrapped(lambda *args, **kwargs: buffer),
            seams.GPU_BIND.wrapped(self._kvcached_bind),
        ):
            super(ElasticWorker, self).initialize_from_config(planned)
        cache, geometry = self.model_runner.extensible_kv_cache, self.kvcached_rank.backing.geometry
        if (
            tuple(zip(cache.segment_offsets, cache.segment_strides, strict=True))
            != geometry.segments
        ):
            raise Unsupported("vLLM and kvcached disagree on this GPU's allocation granularity.")

    def _kvcached_evacuate(self, order: Shrink) -> None:
        # An idle in-process engine is tended from another thread, which has another stream.
        with torch.cuda.stream(self._kvcached_stream):
            super()._kvcached_evacuate(order)

    def _kvcached_leave(self) -> None:
        if self.kvcached_active and hasattr(self, "_kvcached_stream"):
            torch.cuda.set_per_process_memory_fraction(1.0, self._kvcached_ordinal)
        super()._kvcached_leave()

    def _kvcached_alone(self) -> AbstractContextManager[None]:
        """Show vLLM the free memory that there would be with no neighbours."""

        def memory_info(_: Callable[..., Any], device: object = None) -> tuple[int, int]:
            rank = self.kvcached_rank
            ours = CONTEXT_BYTES + self._kvcached_resident() + rank.backed_bytes
            return max(0, rank.member.row.ceiling - ours), rank.member.device.total_bytes

        return seams.MEMORY_INFO.wrapped(memory_info)

    def _kvcached_cap_torch_for_start(self) -> None:
        """The claim is an estimate, so torch may also use what nobody has claimed."""
        member = self.kvcached_rank.member
        share = (member.row.fixed + member.unclaimed()) / member.device.total_bytes
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self._kvcached_ordinal)

    def _kvcached_settle(self) -> None:
        """Claim what vLLM would have left free for itself, and hold torch to it."""
        cache = self.model_runner.extensible_kv_cache
        peak = cache.reserved_headroom_bytes
        margin = max(stock.KV_CACHE_MARGIN_FLOOR_BYTES, int(peak * stock.KV_CACHE_MARGIN_FRACTION))
        ours = self._kvcached_resident() + max(peak, cache.torch_reserve_growth_bytes) + margin
        total = self.kvcached_rank.member.device.total_bytes
        front_ends = getattr(self.parallel_config, "_api_process_count", 1)
        left = reserve_mm_ipc_gpu_memory(total, self.model_config.multimodal_config, front_ends)
        self._kvcached_fixed = ours + total - left
        self.kvcached_rank.member.claim_fixed(self._kvcached_fixed)
        cache.set_torch_memory_limit(ours - stock.KV_CACHE_NON_TORCH_RESERVE_BYTES)
