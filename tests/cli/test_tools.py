"""kvctl hold, watch and doctor, and kvtop."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from rich.console import Console

import kvcached
from kvcached.cli import doctor, hold
from kvcached.cli.dashboard import Dashboard
from kvcached.memory import gauge
from kvcached.sharing.row import Row
from kvcached.sizes import GiB, MiB
from tests.support.ledger import tenant
from tests.support.waiting import wait_until

BIN = Path(sys.executable).parent


def run(program, *args, **env):
    return subprocess.run(
        [BIN / program, *args], capture_output=True, text=True, env=os.environ | env, timeout=120
    )


@pytest.fixture
def nvml(monkeypatch):
    """One GPU of 80 GiB, with 30 free."""

    def handle(key):
        if key != "GPU-1234":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    memory = SimpleNamespace(total=81 * GiB, reserved=GiB, free=30 * GiB)
    monkeypatch.setattr(gauge, "_start_nvml", lambda: None)
    monkeypatch.setattr(gauge, "gpu_keys", list)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda *_, version: memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: "H100")


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill $$"], 143), (["no-such-program"], 127)],
)
def test_hold_exits_as_its_job_does_and_leaves_no_row(ledger, command, status):
    assert run("kvctl", "hold", "--device=cpu", "1M", "--", *command).returncode == status
    assert list(ledger.iterdir()) == []


def test_hold_passes_arguments_untouched_and_the_room_is_there_before_the_job(ledger):
    code = "import sys, kvcached; (t,) = kvcached.tenants(); "
    code += "print(sys.argv[1:], t.ipc, t.fixed_bytes)"
    job = [sys.executable, "-c", code, "--json", "$HOME; x"]
    result = run("kvctl", "hold", "--device=cpu", "64M", "--name=etl", "--", *job)
    assert result.stdout == f"['--json', '$HOME; x'] etl {64 * MiB}\n"


def test_a_held_job_gets_the_files_that_its_shell_opened(ledger):
    line = '"$0" hold --device=cpu 1M -- cat <(echo through)'
    assert subprocess.check_output(["bash", "-c", line, BIN / "kvctl"]) == b"through\n"


def test_hold_hands_on_a_signal_and_never_starts_a_job_that_cannot_fit(ledger):
    command = [BIN / "kvctl", "hold", "--device=cpu", "1M", "--", "sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        wait_until(lambda: tenant("hold:sh"))
        holder.terminate()
        assert holder.wait() == 128 + signal.SIGTERM
    result = run("kvctl", "hold", "--device=cpu", "100%", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "can never fit" in result.stderr


def test_hold_on_a_gpu_creates_no_context(ledger, driver):
    code = """
import sys
from kvcached.cli import hold
from kvcached.memory import gauge
gauge.read = lambda key: gauge.Reading("fake", 1 << 30, 1 << 30)
sys.exit(hold.run_held("25%", sys.argv[1:], None, "job", None))
"""
    job = [BIN / "kvctl", "list", "--json"]
    output = subprocess.check_output(
        [sys.executable, "-c", code, *job], env=os.environ | driver.env
    )
    (listed,) = json.loads(output)
    assert (listed["device"], listed["fixed_bytes"]) == (driver.uuid(), 256 * MiB)
    assert driver.calls()["cuDevicePrimaryCtxRetain"] == 0


def test_hold_asks_cuda_where_nvml_cannot_read_the_gpu(nvml, driver):
    driver.load()
    assert hold._device("cuda:0").free_bytes() == driver.capacity


def test_watch_and_kvtop_show_a_tenant_and_names_complete(ledger):
    with kvcached.Tenant("trainer", "cpu"):
        lines = run("kvctl", "watch", "--json", "-n", "2", "--interval", "0.05").stdout.splitlines()
        assert [json.loads(line)[0]["ipc"] for line in lines] == ["trainer"] * 2
        assert "trainer" in run("kvctl", "watch", "-n", "1", COLUMNS="120").stdout
        coloured = run("kvtop", "-n", "1", FORCE_COLOR="1", TERM="xterm").stdout
        plain = run("kvtop", "-n", "1", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1").stdout
        assert "trainer" in plain and "\x1b[36m" in coloured and "\x1b[36m" not in plain
        words = {
            "_KVCTL_COMPLETE": "complete_bash",
            "COMP_WORDS": "kvctl trim tr",
            "COMP_CWORD": "2",
        }
        assert run("kvctl", **words).stdout.split() == ["trainer"]


@pytest.mark.parametrize("width", [40, 80, 160])
def test_the_bar_is_to_scale_and_nothing_is_wider_than_the_terminal(nvml, width):
    sizes = {"fixed": 20 * GiB, "fixed_resident": 20 * GiB, "used": 20 * GiB, "live": 10 * GiB}
    row = Row("1", "GPU-1234", "a-rather-long-name-for-a-model", **sizes)
    dashboard, console = Dashboard(), Console(width=width, color_system=None)
    dashboard.sample([row])
    with console.capture() as capture:
        console.print(dashboard)
    lines = capture.get().splitlines()
    eighth = width // 8
    assert "█" * 2 * eighth + "▓" * eighth + "░" * eighth + "#" * eighth + "·" * 3 * eighth in lines
    assert max(map(len, lines)) <= width
    assert "10.0 GiB" in capture.get()


def test_a_gpu_that_nvml_does_not_know_is_still_shown(nvml):
    dashboard, console = Dashboard(), Console(width=80)
    dashboard.sample([Row("1", "GPU-9", "chat", device_bytes=GiB, used=MiB)])
    with console.capture() as capture:
        console.print(dashboard)
    assert "free unknown" in capture.get()


def test_doctor_gives_each_failure_its_fix(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KVCACHED_DIR", str(tmp_path / "file" / "ledger"))
    monkeypatch.setattr(doctor, "_driver", list)
    monkeypatch.setattr(doctor, "_LOAD_PLUGIN", "raise SystemExit('This vLLM lacks a hook.')")
    failures = {each.check: each for each in doctor.examine() if each.status == "failed"}
    assert "KVCACHED_DIR" in failures["ledger"].fix
    assert "lacks a hook" in failures["vllm"].detail and "pip install" in failures["vllm"].fix


def test_doctor_finds_each_gpu_without_a_context(driver):
    driver.load()
    (found,) = doctor._driver()
    assert found[0] == "ok" and driver.uuid() in found[1]
    assert driver.calls()["cuDevicePrimaryCtxRetain"] == 0


@pytest.mark.engine
def test_doctor_fails_a_machine_with_no_gpu_until_the_cpu_platform_is_on(ledger):
    result = run("kvctl", "doctor", CUDA_VISIBLE_DEVICES="", KVCACHED_LIMIT="x")
    assert result.returncode == 1
    assert "KVCACHED_CPU=true" in result.stdout and "KVCACHED_LIMIT='x'" in result.stdout
    result = run("kvctl", "doctor", "--json", CUDA_VISIBLE_DEVICES="", KVCACHED_CPU="1")
    findings = {each["check"]: each["status"] for each in json.loads(result.stdout)}
    assert (result.returncode, findings["vllm"], findings["driver"]) == (0, "ok", "ok")
