import json
import subprocess
import sys
from pathlib import Path

import pytest

from kvcached.memory.device import host_device
from kvcached.sizes import MiB
from tests.support.simulated import SimulatedEngine
from tests.support.simulated.load import prompts, serve
from tests.support.waiting import stop

KVCTL = Path(sys.executable).with_name("kvctl")


def kvctl(*args):
    return subprocess.run([KVCTL, *args], capture_output=True, text=True)


def tenant_after(*args):
    result = kvctl(*args, "--json")
    assert result.returncode == 0, result.stderr
    (tenant,) = json.loads(result.stdout)
    return tenant


@pytest.fixture
def engine(ledger):
    env = {"ENABLE_KVCACHED": "1", "KVCACHED_DIR": str(ledger), "KVCACHED_IPC_NAME": "chat"}
    with SimulatedEngine(env) as engine:
        serve(engine, prompts(16, 500))
        yield engine


def test_an_empty_ledger_lists_nothing_and_is_not_created(ledger):
    assert kvctl("list").stdout == "No tenants are running.\n"
    assert json.loads(kvctl("list", "--json").stdout) == []
    assert not ledger.exists()


def test_listing_imports_no_framework_and_touches_no_driver(ledger):
    code = (
        "import sys, kvcached, kvcached.cli.kvctl; kvcached.tenants(); "
        "print({'torch', 'vllm', 'kvcached.memory._native'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.engine
def test_commands_wait_for_their_effect_and_report_it(engine):
    listed = tenant_after("list")
    assert (listed["ipc"], listed["device"], listed["pid"]) == ("chat", "host", engine.pid)
    assert listed["used_bytes"] >= listed["cached_bytes"] > 7 * MiB
    assert (listed["live_bytes"], listed["floor_bytes"], listed["limit_bytes"]) == (0, 0, None)
    assert kvctl("list").stdout.splitlines()[-1].split()[:4] == [
        "chat",
        "host",
        str(engine.pid),
        "idle",
    ]

    limited = tenant_after("limit", "chat", "4 mb")
    assert 3 * MiB < limited["used_bytes"] <= limited["limit_bytes"] == 4 * MiB
    assert (
        tenant_after("limit-percent", "chat", "50")["limit_bytes"] == host_device().total_bytes // 2
    )
    assert tenant_after("limit", "chat", "none")["limit_bytes"] is None
    assert tenant_after("floor", "chat", "2M")["floor_bytes"] == 2 * MiB
    assert tenant_after("weight", "chat", "2.5")["weight"] == 2.5
    trimmed = tenant_after("trim", "chat")
    assert (trimmed["cached_bytes"], trimmed["used_bytes"]) == (0, 32 * 1024)


@pytest.mark.engine
def test_mistakes_exit_with_2_and_silence_with_1(engine):
    for args, complaint in [
        (("limit", "caht", "1G"), "Did you mean 'chat'?"),
        (("limit", "chat", "lots"), "limit='lots' is not valid"),
        (("limit-percent", "chat", "120"), "'120%' is not valid"),
        (("limit", "chat", "1K"), "below its smallest size"),
    ]:
        result = kvctl(*args)
        assert (result.returncode, result.stdout) == (2, "")
        assert complaint in result.stderr
    assert tenant_after("list")["limit_bytes"] is None
    stop(engine.pid)
    result = kvctl("trim", "chat", "--timeout", "0.2")
    assert result.returncode == 1
    assert f"chat (pid {engine.pid}) has not answered" in result.stderr
