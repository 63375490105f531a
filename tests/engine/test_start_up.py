"""Asked to be on, kvcached is on, or start-up fails and says why."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest

import kvcached
from kvcached.engine.seams import check_version
from tests.support.ledger import tenant


def remove(module, owner, name):
    delattr(getattr(sys.modules[module], owner), name)


def remove_function(module, name):
    delattr(sys.modules[module], name)


def pose_as(version):
    sys.modules["vllm"].__version__ = version


def bind_a_copy():
    from vllm.v1.worker import utils

    allocate = utils.allocate_kv_cache
    utils.allocate_kv_cache = lambda *args: {
        name: view[:1].clone() for name, view in allocate(*args).items()
    }


def keep_sinks_in_fixed_blocks():
    from vllm.v1.core.single_type_kv_cache_manager import (
        FullAttentionManager,
        SinkFullAttentionManager,
    )

    sinks = partial(SinkFullAttentionManager.layer_config, sink_len=64)
    FullAttentionManager.layer_config = sinks


def read_mismatched_groups(core):
    from vllm.v1.kv_cache_interface import KVCacheTensor
    from vllm.v1.kv_cache_layout import KVCacheLayout

    from kvcached.engine.layout import read_segments

    config = SimpleNamespace(
        num_blocks=10,
        kv_cache_groups=[
            SimpleNamespace(layer_names=["a"], block_size=16),
            SimpleNamespace(layer_names=["b"], block_size=32),
        ],
        kv_cache_tensors=[
            KVCacheTensor(81920, ["a"], 40960, 4096),
            KVCacheTensor(81920, ["b"], 81920, 8192),
        ],
    )
    read_segments(config, KVCacheLayout.LBNHC)


def all_seams_exist(core):
    from kvcached.engine import seams

    seams.check([*seams.GPU_WORKER, *seams.CPU_WORKER, *seams.OFFLOADING])
    seams.check([seams.METRICS_REGISTRY])
    return True


@pytest.mark.parametrize(
    "version", ["0.36.0", "0.36.2+cu130", "v0.36.1rc1", "0.36.1.dev5+gabc", "dev", "0.1.dev1+g12"]
)
def test_odd_version_strings_are_accepted(version):
    assert check_version(version) is None


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0rc1", "0.360.0", "1.36.0"])
def test_other_releases_are_refused_by_name(version):
    with pytest.raises(kvcached.Unsupported, match=f"this is vLLM {version}"):
        check_version(version)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("setup", "complaint"),
    [
        ({"limit": "plenty"}, "KVCACHED_LIMIT='plenty' is not valid: use a size such as"),
        ({"env": {"ENABLE_KVCACHED": "maybe"}}, "ENABLE_KVCACHED='maybe' is not valid"),
        ({"limit": "1K"}, "limit of a .* is below its smallest size"),
        ({"budget": "1K"}, "do not fit in the 1.0 KiB"),
        ({"prepare": partial(pose_as, "0.37.0")}, "this is vLLM 0.37.0"),
        (
            {
                "prepare": partial(
                    remove, "vllm.v1.core.block_pool", "BlockPool", "move_block_hashes"
                )
            },
            "lacks vllm.v1.core.block_pool.BlockPool.move_block_hashes",
        ),
        (
            {
                "prepare": partial(
                    remove_function, "vllm.v1.worker.utils", "_allocate_kv_cache_buffer"
                )
            },
            "lacks vllm.v1.worker.utils._allocate_kv_cache_buffer",
        ),
        ({"prepare": keep_sinks_in_fixed_blocks}, "which SinkFullAttentionManager manages"),
        ({"prepare": bind_a_copy}, "lies outside kvcached's reservation"),
        ({"env": {"VLLM_KV_CACHE_LAYOUT": "LHBNC"}}, "layout LHBNC"),
        *[
            (
                {"options": {"kv_transfer_config": {"kv_connector": name, "kv_role": "kv_both"}}},
                f"the KV connector {name}",
            )
            for name in ("NixlConnector", "MooncakeConnector", "SimpleCPUOffloadConnector")
        ],
    ],
)
def test_what_cannot_work_stops_start_up_by_name_and_leaves_no_row(start, setup, complaint):
    with pytest.raises((kvcached.KvcachedError, ValueError), match=complaint):
        start("a", **setup)
    assert tenant("a") is None


@pytest.mark.engine
def test_groups_that_disagree_are_named_with_their_block_sizes_and_bytes(start):
    engine = start("a")
    assert engine.call(all_seams_exist)
    with pytest.raises(kvcached.Unsupported, match=r"16 tokens and 4096 bytes.*32 tokens and 8192"):
        engine.call(read_mismatched_groups)


@pytest.mark.engine
def test_an_allow_list_of_plugins_does_not_turn_it_off_and_a_typo_gets_one_line(tmp_path):
    code = """
import vllm
from tests.support.mocked_gpu import tiny_llama
vllm.EngineArgs(**tiny_llama(%r)).create_engine_config()
"""
    env = {"ENABLE_KVCACHED": "on", "KVCACHED_CPU": "on", "VLLM_PLUGINS": "", "KVCACHED_LIMT": "1G"}
    output = subprocess.check_output(
        [sys.executable, "-c", code % str(tmp_path)],
        env=os.environ | env | {"KVCACHED_AUTOPATCH": "1"},
        text=True,
    )
    assert output.count("kvcached does not know") == output.count("KVCACHED_LIMT") == 1
    assert "kvcached is on" not in output
