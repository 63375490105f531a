"""What kvcached adds to any vLLM worker. gpu_worker.py and cpu_worker.py adapt it to a runner."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.extensible_kv_cache import pad_kv_cache_segments
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from kvcached.engine import layout, offload, support
from kvcached.engine.bell import Invitation
from kvcached.engine.messages import Order, Report, Shrink, Usage, Welcome
from kvcached.engine.peers import Peers
from kvcached.engine.rank import Rank
from kvcached.engine.seams import replaced
from kvcached.engine.weights import estimate_weight_bytes
from kvcached.errors import Unsupported
from kvcached.memory.device import Device
from kvcached.settings import MAX_NAME_LENGTH, NAME_CHARACTERS, Settings

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker as _Base
else:
    _Base = object

_MOVE_BYTES = 256 << 20
"""Copied in one go. The CPU runner copies through a temporary of this size."""


class ElasticWorker(_Base):
    """Mixed in ahead of the worker class. Our names start with `kvcached` so as not to collide."""

    kvcached_rank: Rank
    kvcached_active = False

    # What an adapter provides.

    def _kvcached_device(self) -> Device:
        raise NotImplementedError

    def _kvcached_allowance(self, weight_bytes: int) -> int:
        """Fixed bytes beyond the weights, to start with."""
        raise NotImplementedError

    def _kvcached_resident(self) -> int:
        """Fixed bytes that are in use now."""
        raise NotImplementedError

    # vLLM's worker interface.

    def init_device(self) -> None:
        self._kvcached_explicit = support.take_over_sizing(self.cache_config)
        name = str(self.model_config.served_model_name).rstrip("/").rpartition("/")[2]
        name = re.sub(f"[^{NAME_CHARACTERS}]", "-", name)[: MAX_NAME_LENGTH - 4] or "vllm"
        device, settings = self._kvcached_device(), Settings.from_environment()
        peers = Peers(self.vllm_config, self.rank, self.distributed_init_method)
        self.kvcached_rank = rank = Rank(device, settings, name, peers.engine)
        rank.member.gather = peers.gather if peers.count > 1 else None
        self.kvcached_active = True
        try:
            self._kvcached_lower_limit(self._kvcached_explicit.bytes)
            self._kvcached_claim_to_start(estimate_weight_bytes(self.vllm_config))
            super().init_device()
        except BaseException:
            self._kvcached_leave()
            raise
        rank.watch_device(self._kvcached_resident)

    def load_model(self, **options: Any) -> None:
        try:
            super().load_model(**options)
            self._kvcached_claim_to_start(self._kvcached_resident())
        except BaseException:
            # vLLM does not shut down a worker that failed to load, and the process may live on.
            self._kvcached_leave()
            raise

    def get_kv_cache_layer_configs(self) -> Any:
        layers = super().get_kv_cache_layer_configs()
        support.check_layers(layers)
        return layers

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if not kv_cache_config.kv_cache_groups:
            self._kvcached_leave()
            super().initialize_from_config(kv_cache_config)
            return
        rank, kv_layout = self.kvcached_rank, KVCacheLayout[kv_cache_config.kv_cache_layout]
        # First as planned, since padding fails less helpfully on groups that do not agree.
        layout.read_segments(kv_cache_config, kv_layout)
        granule = rank.member.device.backend.granule
        padded = pad_kv_cache_segments(kv_cache_config, kv_layout, granule)
        geometry = rank.reserve(layout.read_segments(padded, kv_layout), padded.num_blocks)
        if (blocks := self._kvcached_explicit.blocks) is not None:
            self._kvcached_lower_limit(geometry.bytes_for(blocks))
        self._kvcached_bound = False
        self._kvcached_allocate(kv_cache_config, padded)
        if not self._kvcached_bound:
            raise Unsupported(
                f"{type(self.model_runner).__name__} bound its KV cache in a way that kvcached "
                "does not know. Unset ENABLE_KVCACHED for this model."
            )

    def compile_or_warm_up_model(self) -> Any:
        if not self.kvcached_active:
            return super().compile_or_warm_up_model()
        # Compiles the copy kernel now, not when a neighbour is waiting for memory.
        self._kvcached_evacuate(Shrink(1, [(1, 0)]))
        # Warm-up invents block ids. Sent to the null block, they need no memory from a neighbour.
        with replaced(self.model_runner.block_tables, "redirect_writes_to_null_block", True):
            times = super().compile_or_warm_up_model()
        self._kvcached_start_clean()
        return times

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
            self._kvcached_leave()

    # Called by the scheduler.

    def kvcached_welcome(self) -> Welcome:
        return self.kvcached_rank.welcome()

    def kvcached_attach(self, smallest_chunk: int, capacity: int) -> None:
        self.kvcached_rank.attach(smallest_chunk, capacity)

    def kvcached_connect(self, invitation: Invitation) -> str:
        return self.kvcached_rank.connect(invitation)

    def kvcached_exchange(self, usage: Usage, order: Order) -> Report:
        if isinstance(order, Shrink):
            self._kvcached_evacuate(order)
        return self.kvcached_rank.exchange(usage, order)

    # For adapters.

    def _kvcached_allocate(self, planned: Any, padded: Any) -> None:
        """Run vLLM's initialize_from_config so that the cache lands in the reservation."""
        raise NotImplementedError

    def _kvcached_bind(self, bind: Callable[..., None], views: Any, *args: Any) -> None:
        reservation = self.kvcached_rank.backing.reservation
        layout.check_views(views, reservation.address, reservation.size)
        self._kvcached_bound = True
        bind(views, *args)

    def _kvcached_start_clean(self) -> None:
        """No ids in the block tables, and zeros in every block."""
        self._kvcached_evacuate(Shrink(1, []))
        self.kvcached_rank.suspend(remember=False)
        self.kvcached_rank.back(1)

    def _kvcached_claim_to_start(self, weight_bytes: int) -> None:
        self.kvcached_rank.measure()
        member = self.kvcached_rank.member
        usual = min(
            self._kvcached_allowance(weight_bytes), (member.row.ceiling - weight_bytes) // 2
        )
        # The usual allowance is generous, and must not keep out a model that would fit.
        allowance = max(0, usual // 4, min(usual, (member.room_to_start() - weight_bytes) // 2))
        member.claim_fixed(weight_bytes + allowance)

    def _kvcached_plannable(self, available: int) -> int:
        """vLLM plans for the whole device, since limits change. Only auto-fit heeds them."""
        if self.model_config.original_max_model_len != -1:
            return available
        row = self.kvcached_rank.member.row
        return min(size for size in (available, row.limit, row.budget) if size is not None)

    def _kvcached_lower_limit(self, size: int | None) -> None:
        member = self.kvcached_rank.member
        if size is not None and (member.row.limit is None or size < member.row.limit):
            member.check(limit=size)
            member.update(limit=size)

    def _kvcached_leave(self) -> None:
        if self.kvcached_active:
            self.kvcached_active = False
            self.kvcached_rank.close()

    @torch.inference_mode()
    def _kvcached_evacuate(self, order: Shrink) -> None:
        """Queue the moves behind the steps launched so far, and make the block tables follow."""
        backing = self.kvcached_rank.backing
        geometry, blocks = backing.geometry, backing.ready
        if order.transfers:
            offload.fence(order.transfers)
        if order.moves:
            segments = [
                torch.from_dlpack(self.kvcached_rank.view(offset, blocks * stride)).view(blocks, -1)
                for offset, stride in geometry.segments
            ]
            batch = max(1, _MOVE_BYTES // max(stride for _, stride in geometry.segments))
            for start in range(0, len(order.moves), batch):
                copy_kv_cache_blocks_inplace(segments, blocks, order.moves[start : start + batch])
        # Stale ids in the tails of rows go to the null block: some kernels load what they name.
        new_id = torch.zeros(max(blocks, order.end) + 1, dtype=torch.int32)
        new_id[: order.end] = torch.arange(order.end)
        if order.moves:
            sources, destinations = torch.tensor(order.moves, dtype=torch.int32).unbind(1)
            new_id[sources] = destinations
        tables = self.model_runner.block_tables
        new_id = new_id.to(tables.device, non_blocking=True)
        for table in (*tables.block_tables, *tables.input_block_tables):
            ids = getattr(table, "gpu", table).view(-1)
            ids.copy_(new_id.index_select(0, ids.clamp_(0, len(new_id) - 1)))
