import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvcached.engine import seams
from tests.release.environment import ROOT
from tests.support import inline_engine
from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model

PATCHES = sorted((ROOT / "patches").glob("*.patch"))
VLLM = Path(find_spec("vllm").origin).parent


def apply(patches, folder):
    """To copies, in `folder`, of the files that they change. Returns those."""
    text = "".join(patch.read_text() for patch in patches)
    files = {folder / name for name in re.findall(r"^--- a/(\S+)", text, re.M)}
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        shutil.copy(VLLM.parent / file.relative_to(folder), file)
    for patch in patches:
        # Inside a repository, git would skip these paths without a word.
        env = os.environ | {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
        subprocess.run(["git", "apply", patch], cwd=folder, env=env, check=True)
    return files


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.stem)
def test_each_patch_applies_to_the_pinned_vllm_and_names_what_it_removes(patch, tmp_path):
    assert f"\nvllm=={version('vllm')}\n" in (ROOT / "constraints.txt").read_text()
    for file in apply([patch], tmp_path):
        assert file.read_text() != (VLLM.parent / file.relative_to(tmp_path)).read_text()
        compile(file.read_text(), file, "exec")
    [removes] = re.findall(r"^Removes: (.+)", patch.read_text(), re.M)
    assert set(re.findall(r"\b[A-Z_]{6,}\b", removes)) <= vars(seams).keys()
    assert f"`{patch.stem}`" in (ROOT / "patches/README.md").read_text()


def test_the_patches_apply_together(tmp_path):
    assert len(apply(PATCHES, tmp_path)) > 5


def hooks_called_while_generating(folder):
    import torch
    from vllm.engine import arg_utils
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.engine import core
    from vllm.v1.metrics import loggers, prometheus
    from vllm.v1.worker import utils, worker_base

    called = set()

    def noting(name, result=lambda *_: None):
        return lambda *args: called.add(name) or result(*args)

    class Pool(BlockPool):
        def __init__(self, **options):
            called.add("pool")
            super().__init__(**options)

    def with_our_pool(_, config, scheduler):
        config.block_pool_cls = Pool
        return scheduler

    arg_utils.model_resolvers.append(noting("model"))
    arg_utils.config_checks.append(noting("config"))
    worker_base.worker_class_hooks.append(noting("worker", lambda worker: worker))
    core.scheduler_class_hooks.append(with_our_pool)
    utils.buffer_provider = noting("buffer", lambda size, _: torch.zeros(size, dtype=torch.int8))
    utils.bind_observers.append(noting("bind"))
    prometheus.engine_observers.append(noting("metrics"))
    inline_engine.start(tiny_model("llama", folder), skip_tokenizer_init=True, max_model_len=64)
    [result] = inline_engine.generate([[1, 2, 3]], max_tokens=4, detokenize=False)
    loggers.PrometheusStatLogger(inline_engine.llm().llm_engine.vllm_config)
    inline_engine.stop()
    return called, len(result["tokens"])


def search_first(folder):
    sys.path.insert(0, str(folder))


@pytest.mark.engine
@pytest.mark.extended
def test_the_patched_vllm_generates_and_calls_its_hooks(tmp_path):
    shutil.copytree(VLLM, tmp_path / "vllm", copy_function=os.symlink)
    for file in apply(PATCHES, tmp_path):
        shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)
    with remote_process(**inline_engine.INLINE_CPU) as call:
        call(search_first, tmp_path)
        called, tokens = call(hooks_called_while_generating, tmp_path)
    assert (called, tokens) == (
        {"model", "config", "worker", "pool", "buffer", "bind", "metrics"},
        4,
    )
