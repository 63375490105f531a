"""What vLLM's tests need to run here at all, and a record of which classes they ran on."""

import functools
import logging

import pytest
from vllm.config import VllmConfig
from vllm.model_executor.models import registry
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler

# They configure features that the CPU runner lacks, but start no runner.
VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda self: []
# vLLM would import itself anew in a subprocess to inspect each architecture.
registry._run_in_subprocess = lambda inspect: inspect()

_built = set()


def _record_construction(cls):
    initialize = cls.__init__

    @functools.wraps(initialize)
    def recording(self, *args, **kwargs):
        names = [base.__name__ for base in type(self).__mro__]
        _built.add(next((name for name in names if name.startswith("Elastic")), names[0]))
        initialize(self, *args, **kwargs)

    cls.__init__ = recording


_record_construction(Scheduler)
_record_construction(BlockPool)


@pytest.fixture
def caplog_vllm(caplog, monkeypatch):
    """All that they use of vLLM's conftest.py, whose clean-up would take a second for each test."""
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO)
    return caplog


@pytest.fixture(autouse=True)
def _report_what_was_built(record_property):
    yield
    for name in _built:
        record_property("built", name)
    _built.clear()
