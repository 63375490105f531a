"""The backend over vLLM's real allocator, with host memory standing in for the GPU's."""

import ctypes
import sys

import pytest

from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.engine

WORDS = 40_000


@pytest.fixture(scope="module")
def child():
    with remote_process(ENABLE_KVCACHED="1", KVCACHED_CPU="1") as call:
        yield call


def allocations_copied(steps):
    """Run each step and then a sleep and a wake, which must bring back what was there."""
    sys.modules["vllm.cumem_allocator"] = None  # It needs the driver.
    from unittest import mock

    import torch
    from vllm.device_allocator import AllocationData, cumem
    from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory

    import kvcached.engine

    kvcached.engine.register()
    first, second = (torch.randint(1 << 30, (WORDS,), dtype=torch.int32) for _ in range(2))
    memory = {tensor.data_ptr(): tensor for tensor in (first, second)}

    class Allocator(cumem.CuMemAllocator):
        def _create_and_map(self, handle):
            pass

        def _unmap_and_release(self, handle):
            memory[handle[2]].fill_(-1)

        def _create_cpu_backup(self, size):
            return torch.zeros(size, dtype=torch.uint8)

        def _release_cpu_backup(self, backup):
            pass

        def _copy(self, source, destination, size):
            copied[-1] += size if source in memory else 0
            ctypes.memmove(destination, source, size)

    allocator, copied = Allocator(), []
    for address in memory:
        allocator.pointer_to_data[address] = AllocationData((0, 4 * WORDS, address, 0), "weights")
    backend = SleepModeBackendFactory.get_backend_class("kvcached")()
    backend._get_allocator = lambda: allocator
    backend._words = lambda address, size: memory[address]

    def reload_after_discard():
        kept = first.clone(), second.clone()
        backend.discard(("weights",))
        backend.resume()
        first[:], second[:] = kept

    def swap_rows():
        rows = first[: 1 << 15].view(2, -1)
        rows[:] = rows.flip(0)

    actions = {
        "nothing": lambda: None,
        "one bit": lambda: second[-1:].bitwise_xor_(1),
        "signs": lambda: first[:2].bitwise_xor_(-(1 << 31)),
        "swap words": lambda: first[:2].copy_(first[:2].flip(0)),
        "swap rows": swap_rows,
        "reload": reload_after_discard,
    }
    with mock.patch.multiple(torch.accelerator, synchronize=mock.DEFAULT, empty_cache=mock.DEFAULT):
        for step in steps:
            copied.append(0)
            actions[step]()
            expected = torch.cat([first, second])
            backend.suspend()
            backend.suspend()
            backend.resume()
            assert torch.equal(torch.cat([first, second]), expected)
    return [size // (4 * WORDS) for size in copied]


def test_weights_are_copied_at_the_first_sleep_only(child):
    assert child(allocations_copied, ["nothing"] * 3) == [2, 0, 0]


@pytest.mark.parametrize("change", ["one bit", "signs", "swap words", "swap rows"])
def test_an_allocation_that_changed_is_copied_again(child, change):
    assert child(allocations_copied, ["nothing", change, "nothing"]) == [2, 1, 0]


def test_equal_weights_are_copied_again_once_their_host_copy_was_dropped(child):
    assert child(allocations_copied, ["nothing", "reload", "nothing"]) == [2, 2, 0]


def negate(model):
    for parameter in model.parameters():
        parameter.data.neg_()


def tokens_around_sleeps(folder):
    import vllm

    options = {"enable_sleep_mode": True, "sleep_mode_backend": "kvcached"}
    options |= {"max_num_seqs": 8, "gpu_memory_utilization": 0.3}
    options["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = vllm.LLM(str(folder), skip_tokenizer_init=True, max_model_len=128, **options)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=16, detokenize=False, logprobs=0)

    def generate():
        llm.reset_prefix_cache()
        [output] = llm.generate({"prompt_token_ids": [5, 6, 7]}, greedy)
        return list(output.outputs[0].token_ids), output.outputs[0].cumulative_logprob

    def cycle():
        llm.sleep(1)
        llm.wake_up()
        return generate()

    before = [generate(), cycle(), cycle()]
    llm.apply_model(negate)
    return before, [generate(), cycle(), cycle()]


@pytest.mark.gpu
def test_on_a_gpu_waking_brings_back_the_latest_weights(tmp_path, ledger):
    with remote_process(ENABLE_KVCACHED="1", VLLM_ENABLE_V1_MULTIPROCESSING="0") as call:
        before, after = call(tokens_around_sleeps, tiny_model("llama", tmp_path))
    assert before == [before[0]] * 3 and after == [after[0]] * 3 and before != after
