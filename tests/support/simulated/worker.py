"""A worker whose forward pass waits out a step's time. Its KV cache and block tables are real."""

import fcntl
import os
import struct
import time
from types import SimpleNamespace

import numpy as np
import torch
from vllm.distributed import get_world_group, init_distributed_environment
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker import utils
from vllm.v1.worker.cpu import attn_utils
from vllm.v1.worker.cpu.block_table import CPUBlockTables
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from .model import BLOCK_TOKENS, VOCABULARY, digest

CPU = torch.device("cpu")


class Timeline:
    """A device runs one step at a time. Engines that name the same file share the device."""

    def __init__(self, path):
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT) if path else os.memfd_create("timeline")

    def book(self, seconds):
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        (free_at,) = struct.unpack("d", os.pread(self._fd, 8, 0).ljust(8, b"\0"))
        end = max(free_at, time.monotonic()) + seconds
        os.pwrite(self._fd, struct.pack("d", end), 0)
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return end


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self._output, self._ready_at = output, ready_at

    def get_output(self):
        time.sleep(max(0.0, self._ready_at - time.monotonic()))
        return self._output

    def get_kv_connector_output(self):
        return None


class SimulatedWorker(WorkerBase):
    """With `setup.checked`, each layer stores the tokens, and samples from what it reads back."""

    setup = None
    driver = None
    steps = 0
    _charged = 0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        parallel, self._gpu = self.parallel_config, 0
        self._has_peers = parallel.world_size_across_dp > 1
        if self.driver and self.setup.devices:
            self._gpu = self.setup.devices[self.rank]
            os.environ["CUDA_VISIBLE_DEVICES"] = str(self._gpu)
            self.driver.load()

    def init_device(self):
        if self._has_peers:
            size, method = self.parallel_config.world_size, self.distributed_init_method
            init_distributed_environment(size, self.rank, method, self.local_rank, "gloo")
        self.device = CPU
        self.model_runner = SimpleNamespace(model=None)
        self._timeline = Timeline(self.setup.timeline)
        self._rows, self._tokens = {}, {}
        self._free_rows = list(range(self.scheduler_config.max_num_seqs))

    def load_model(self):
        size = self.setup.shape.weight_bytes
        self.model_runner.model = model = torch.nn.Module()
        model.register_buffer("weights", torch.empty(size, dtype=torch.uint8, device="meta"))
        if self.driver and size:
            assert self.driver.charge(size, self._gpu), "the weights do not fit"
            self._charged = size

    def shutdown(self):
        if self._charged:
            self.driver.charge(-self._charged, self._gpu)
            self._charged = 0

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return [layout.name for layout in KVCacheLayout]

    def get_kv_cache_layer_configs(self):
        shape = self.setup.shape
        stage = self.rank // self.parallel_config.tensor_parallel_size
        spec = AttentionSpec(
            BLOCK_TOKENS,
            num_kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            dtype=torch.float16,
        )
        return {
            f"layers.{index}.attn": SlidingWindowManager.layer_config(spec, sliding_window=window)
            if window
            else FullAttentionManager.layer_config(spec)
            for index, window in enumerate(shape.windows)
            if not shape.stages or shape.stages[index] == stage
        }

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, config):
        groups = config.kv_cache_groups
        self.model_runner.block_tables = CPUBlockTables(
            [group.block_size for group in groups],
            self.scheduler_config.max_num_seqs,
            1,
            [-(-self.model_config.max_model_len // group.block_size) for group in groups],
            CPU,
        )
        self._layers, self._address = [], None
        if not (self.setup.checked or hasattr(self, "kvcached_rank")):
            return
        views = utils.allocate_kv_cache(config, CPU, KVCacheLayout[config.kv_cache_layout])
        layer = SimpleNamespace(bind_kv_cache=lambda view: None)
        attn_utils.bind_kv_cache_to_layers(views, dict.fromkeys(views, layer))
        first = min(views.values(), key=torch.Tensor.data_ptr)
        self._address, self._stride = first.data_ptr(), first.stride(0) * first.element_size()
        for index, group in enumerate(groups if self.setup.checked else ()):
            window = getattr(group.manager_config.params, "sliding_window", None)
            for name in group.layer_names:
                # The last value of each token, so that a block cut short would show.
                self._layers.append(
                    (index, window, views[name].view(torch.int16).numpy()[:, -1, :, -1])
                )

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def synchronize_device(self):
        pass

    def reset_encoder_cache(self):
        pass

    def execute_dummy_batch(self):
        self._meet_other_replicas()

    def execute_model(self, step):
        if self.setup.step_time.lag and self.rank == self.parallel_config.world_size - 1:
            time.sleep(self.setup.step_time.lag)
        computed = self._update_requests(step)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._meet_other_replicas()
        ends = {key: computed[key] + count for key, count in step.num_scheduled_tokens.items()}
        # All writes come first: a request may hit a block that another fills in the same step.
        for key, end in ends.items() if self._layers else ():
            self._write(key, computed[key], end)
        sampled = [self._sample(key, end) for key, end in ends.items()]
        seconds = self.setup.step_time.of(step.total_num_scheduled_tokens, sum(ends.values()))
        ready_at = self._timeline.book(seconds)
        if self.driver and self._address:
            highest = max(
                int(table.max()) for table in self.model_runner.block_tables.block_tables_np
            )
            size = (highest + 1) * self._stride
            assert self.driver.is_accessible(self._address, size), "a table names a hole"
            self.driver.queue_kernel(self._address, size, ready_at - time.monotonic())
        self.steps += 1
        self._output = Pending(ModelRunnerOutput(list(ends), sampled), ready_at)
        return None

    def sample_tokens(self, grammar):
        return self._output

    def _meet_other_replicas(self):
        """As the layers of a mixture of experts do."""
        if self.parallel_config.data_parallel_size > 1:
            get_world_group().barrier()

    def _update_requests(self, step):
        tables, computed = self.model_runner.block_tables, {}
        for key in step.finished_req_ids | (step.preempted_req_ids or set()):
            if key in self._rows:
                self._free_rows.append(self._rows.pop(key))
                del self._tokens[key]
        for new in step.scheduled_new_reqs:
            self._rows[new.req_id] = row = self._free_rows.pop()
            self._tokens[new.req_id] = list(new.prefill_token_ids)
            tables.append_block_ids(row, new.block_ids, overwrite=True)
            computed[new.req_id] = new.num_computed_tokens
        old = step.scheduled_cached_reqs
        for key, ids, count in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            if ids is not None:
                tables.append_block_ids(self._rows[key], ids, overwrite=False)
            computed[key] = count
        return computed

    def _slots(self, key, group, start, end):
        positions = np.arange(start, end)
        table = self.model_runner.block_tables.block_tables_np[group][self._rows[key]]
        return table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS

    def _write(self, key, start, end):
        for group, _, cache in self._layers:
            cache[self._slots(key, group, start, end)] = self._tokens[key][start:end]

    def _sample(self, key, end):
        if end < len(self._tokens[key]):
            return []
        seen = (
            cache[self._slots(key, group, max(0, end - (window or end)), end)]
            for group, window, cache in self._layers
        )
        if self._has_peers:
            seen = self._as_the_whole_model_sees(seen, np.array(self._tokens[key][:end]))
        self._tokens[key].append(sum(map(digest, seen)) % VOCABULARY)
        return self._tokens[key][-1:]

    def _as_the_whole_model_sees(self, seen, tokens):
        """Only one rank's samples reach the scheduler, so each vouches for its own layers."""
        for read, (_, window, _) in zip(seen, self._layers, strict=True):
            if not np.array_equal(read, tokens[-(window or 0) :]):
                print(f"Rank {self.rank} read other tokens than it wrote.", flush=True)
                os._exit(1)
        return [tokens[-(window or 0) :] for window in self.setup.shape.windows]
