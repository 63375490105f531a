"""Keeps vLLM's native KV offloading right while blocks move and vanish.

Its connector remembers block ids between steps, reads blocks after they are freed, and waits for
its transfers only when a block is handed out again.
"""

from typing import Any

from vllm.v1.request import RequestStatus

from kvcached.engine.messages import Shrink

CONNECTOR = "OffloadingConnector"


def follow(scheduler: Any, order: Shrink) -> Shrink:
    """Renumber what the connector remembers, and add its transfers under way to `order`."""
    offloader = scheduler.connector.scheduler
    new_ids = {destination: 0 for _, destination in order.moves} | dict(order.moves)

    def renumbered(block: int) -> int:
        """The null block stands for one that is lost, and is never stored."""
        return new_ids.get(block, block if block < order.end else 0)

    for state in offloader._req_status.values():
        # A chunk of freed blocks is stored whole, with any null block in it as a placeholder.
        span = 1 if state.req.status == RequestStatus.RUNNING else offloader.config.blocks_per_chunk
        for group in state.group_states:
            ids = list(map(renumbered, group.block_ids))
            lost = [at for at, old in enumerate(group.block_ids) if old and not ids[at]]
            for start in {at - at % span for at in lost}:
                ids[start : start + span] = [0] * len(ids[start : start + span])
            group.block_ids[:] = ids
        state.finished_boundary_state_offloads = [
            (group, renumbered(block), boundary)
            for group, block, boundary in state.finished_boundary_state_offloads
        ]
    for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
        offers = manager._pending_boundary_state_offloads
        offers[:] = [offer for offer in offers if offer[2].ref_cnt]
    return order._replace(transfers=frozenset([*offloader._job_statuses, *offloader._reset_fence]))


def fence(transfers: frozenset[int]) -> None:
    """In a worker: start these transfers, and make the model's stream wait for them."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
        OffloadingConnectorMetadata,
    )

    get_kv_transfer_group().handle_preemptions(OffloadingConnectorMetadata({}, {}, set(transfers)))
