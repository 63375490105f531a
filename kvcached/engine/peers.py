"""The workers that cannot run without each other, and how they talk before vLLM lets them."""

import copy
import json
import re
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from vllm.distributed import get_world_group
from vllm.utils.network_utils import split_zmq_path

from kvcached.errors import Unsupported
from kvcached.sharing.member import LONGEST_START

_POLL = 0.01


def engine_id(instance_id: str) -> str:
    """Data-parallel ranks are one tenant, though under Ray vLLM numbers their ids."""
    return re.sub(r"_dp\d+$", "", instance_id)


class Peers:
    """Tensor and pipeline ranks, and for a mixture of experts the data-parallel ones too.

    A worker claims memory before it has a context, and vLLM connects its workers only after. Until
    then they meet in the store through which vLLM is about to connect them.
    """

    def __init__(self, config: Any, rank: int, init_method: str) -> None:
        parallel = config.parallel_config
        first = parallel.data_parallel_rank * parallel.world_size
        self.count: int = parallel.world_size_across_dp
        self.engine = engine_id(config.instance_id)
        self._rank, self._round = first + rank, 0
        if self.count > 1:
            self._store = self._open_store(parallel, init_method)
            # With --nnodes, each node has made up an id of its own.
            self.engine = self.gather(self.engine)[first]

    def gather(self, value: Any) -> list[Any]:
        if not dist.is_initialized():
            return self._gather_in_store(value)
        self._store = None
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=get_world_group().cpu_group)
        return values

    def _open_store(self, parallel: Any, init_method: str) -> Any:
        host, is_master = parallel.data_parallel_master_ip, self._rank == 0
        if parallel.nnodes > 1:
            host, port = parallel.master_addr, parallel.master_port
        elif parallel.data_parallel_size > 1 and parallel._coord_store_port:
            port, is_master = parallel._coord_store_port, False
        elif parallel.data_parallel_size > 1:
            # Asking uses the port up, and vLLM must be given the same one.
            port = copy.deepcopy(parallel).get_next_dp_init_port()
        elif init_method.startswith("file://"):
            return dist.FileStore(f"{init_method.removeprefix('file://')}.kvcached", self.count)
        else:
            _, host, port = split_zmq_path(init_method)
        return dist.TCPStore(
            host,
            int(port),
            self.count,
            is_master,
            timedelta(seconds=LONGEST_START),
            # A client that waits is counted, which lets a master without kvcached show itself.
            wait_for_workers=not is_master,
            multi_tenant=True,
        )

    def _gather_in_store(self, value: Any) -> list[Any]:
        store, self._round = self._store, self._round + 1
        keys = [f"kvcached/{self._round}/{rank}" for rank in range(self.count)]
        store.set(keys[self._rank], json.dumps(value))
        deadline = time.monotonic() + LONGEST_START
        while True:
            # Looked at first: a rank with kvcached goes on to torch only after all have come.
            gone_ahead = self._round == 1 and any("default_pg" in k for k in store.list_keys())
            if not (absent := [rank for rank, key in enumerate(keys) if not store.check([key])]):
                return [json.loads(each) for each in store.multi_get(keys)]
            if gone_ahead or time.monotonic() > deadline:
                raise Unsupported(
                    f"Rank {', '.join(map(str, absent))} of {self.count} has not started with "
                    "kvcached. On every node, install kvcached and set ENABLE_KVCACHED."
                )
            time.sleep(_POLL)
