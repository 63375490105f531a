"""`ENABLE_KVCACHED=true vllm serve`, from the package as git would install it."""

import os
import site
import subprocess
import sys
import venv
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvcached
from kvcached.sizes import MiB
from tests.support.ledger import tenant
from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model
from tests.support.waiting import wait_until

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """A Python with its own wheel of kvcached, and this environment's other packages."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    venv.create(folder := tmp_path / "venv", symlinks=True)
    python = folder / "bin/python"
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--python", python]
    subprocess.run([*install, "--no-cache", f"git+{ROOT.as_uri()}"], check=True, cwd=tmp_path)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "others.pth").write_text(site.getsitepackages()[0])
    return python


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name, sample.labels.get("kind")): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_spawned_engine_is_elastic_and_reports_on_its_own_metrics(python, ledger, tmp_path):
    with remote_process() as call:
        model = call(tiny_model, "llama", tmp_path)
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, "--uds", "socket"]
    env = os.environ | {
        "ENABLE_KVCACHED": "true",
        "KVCACHED_CPU": "true",
        "KVCACHED_LIMIT": "8M",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "PYTHONPATH": "",
    }
    transport = httpx.HTTPTransport(uds=str(tmp_path / "socket"))

    def complete(token, length):
        body = {"prompt": [token] * length, "max_tokens": 2, "return_token_ids": True}
        return client.post("/v1/completions", json=body)

    def healthy():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with (
        subprocess.Popen([*command, "--skip-tokenizer-init"], env=env, cwd=tmp_path) as server,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=60) as client,
    ):
        try:
            wait_until(healthy, timeout=300)
            maps = Path(f"/proc/{tenant('llama').pid}/maps").read_text()
            assert f"{python.parents[1]}/lib" in maps
            for token in range(4):
                complete(token, 1500).raise_for_status()
            (limited,) = kvcached.set_limit("llama", "2M")
            refused = complete(9, 1500)
            assert refused.status_code == 400
            assert "allow llama at most 2.0 MiB" in refused.json()["error"]["message"]
            found = samples(client)
        finally:
            server.terminate()
    assert 0 < limited.used_bytes <= found["kvcached_bytes", "used"] <= 2 * MiB
    assert found["kvcached_bytes", "limit"] == 2 * MiB
    assert found["kvcached_map_seconds_count", None] > 1
    assert found["kvcached_reclaim_seconds_count", None] >= 1
    assert found["kvcached_starved_seconds_total", None] > 0
    wait_until(lambda: tenant("llama") is None)
