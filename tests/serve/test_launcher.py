import asyncio
import os
import shutil
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from kvcached.serve import rendezvous
from kvcached.serve.log import MAX_BYTES, Log
from tests.serve.harness import is_gone, serving
from tests.support.waiting import wait_until

PLAIN = {"model": "m"}
STUBBORN = {"model": "m", "args": ["--stubborn"]}


def test_a_failed_start_shows_its_cause_backs_off_and_leaves_the_others_up(tmp_path):
    with serving(tmp_path, {"good": PLAIN, "bad": {"model": "broken"}}) as server:
        refused = server.complete("bad")
        assert refused.status_code == 503
        assert "status 1: ValueError: no such" in refused.json()["error"]["message"]
        assert server.complete("good").status_code == 200
        assert server.http.get("/health").status_code == 200
        paths = "health/live", "health/ready", "models/good/ready", "models/bad/ready"
        replies = [server.http.get(f"/v2/{path}") for path in paths]
        assert [(reply.status_code, reply.json()) for reply in replies] == [
            (200, {"live": True}),
            (400, {"live": True, "ready": False}),
            (200, {"name": "good", "ready": True}),
            (400, {"name": "bad", "ready": False}),
        ]
        wait_until(lambda: "Trying again in 2 s" in server.output)
        assert "ValueError: no such" in server.output and "\x1b" not in server.output


def test_a_dead_engine_is_restarted_with_no_children_left_and_the_reason_given(tmp_path):
    with serving(tmp_path, {"a": STUBBORN}, stop_timeout=0.1) as server:
        family = server.descendants()
        with server.held_stream("a", tmp_path / "gate") as finish:
            os.kill(pid := server.engines()["a"]["pid"], signal.SIGKILL)
            with pytest.raises(httpx.RemoteProtocolError):
                finish()
        # A process that is dying can still accept a connection.
        wait_until(lambda: server.engines()["a"]["pid"] != pid)
        assert server.echo("a")["pid"] != pid
        assert "a: the engine was killed by signal 9" in server.output
        assert len(family) == 3 and all(map(is_gone, family))


def test_engines_come_back_after_their_sockets_were_deleted(tmp_path):
    with serving(tmp_path, {"a": {"model": "m"}}) as server:
        before = server.echo("a")
        shutil.rmtree(Path(before["argv"][before["argv"].index("--uds") + 1]).parent)
        os.kill(before["pid"], signal.SIGKILL)
        wait_until(lambda: server.output.count("a: ready after") == 2)
        assert server.echo("a")["pid"] != before["pid"]


def test_ctrl_c_drains_and_then_kills_an_engine_that_ignores_term(tmp_path):
    with serving(tmp_path, {"a": STUBBORN}, stop_timeout=0.1) as server:
        family = server.descendants()
        with server.held_stream("a", tmp_path / "gate") as finish:
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.complete("a").status_code == 503
            finish()
        assert server.process.wait(30) == 0
        wait_until(lambda: all(map(is_gone, family)))
        assert "a: ignored TERM" in server.output


def test_no_child_outlives_a_killed_launcher_and_it_can_start_again(tmp_path):
    with serving(tmp_path, {"a": STUBBORN}) as server:
        family = server.descendants()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, family)))
        assert len(family) == 3
        assert "No `kvctl serve FILE` is running" in server.kvctl("status").stderr
    with serving(tmp_path, {"a": PLAIN}) as server:
        assert server.http.post("/tokenize", json={}).json()["name"] == "a"


def test_a_killed_engine_or_launcher_leaves_no_shared_memory(tmp_path):
    segment = Path(f"/dev/shm/kvcached-test-{uuid.uuid4().hex}")
    models = {"a": {"model": "m", "args": ["--stubborn", "--shared-memory", segment.name]}}
    with serving(tmp_path, models, stop_timeout=0.1) as server:
        os.kill(server.engines()["a"]["pid"], signal.SIGKILL)
        wait_until(lambda: server.engines()["a"]["restarts"])
        # The new engine could not have made a segment of the same name.
        assert server.complete("a").status_code == 200 and segment.exists()
        server.process.kill()
        wait_until(lambda: not segment.exists())


def test_an_error_that_the_engine_survived_is_not_given_as_the_cause(tmp_path):
    log = Log(tmp_path / "a.log")
    log.path.write_text(
        "(APIServer) WARNING 01-02 [base.py] ValueError: Tokenizer not available\n"
        "(APIServer) WARNING 01-02 [core_client.py] MPClient: engine core exited unexpectedly;\n"
        "(APIServer) ERROR 01-02 [async_llm.py] EngineDeadError: See stack trace (above)\n"
    )
    assert log.cause_of_exit(0) == "exited with status 0: engine core exited unexpectedly"


def test_a_full_log_moves_aside_while_its_engine_writes_on(tmp_path):
    log = Log(tmp_path / "a.log")
    log.begin()
    with log.path.open("ab", buffering=0) as engine:
        engine.truncate(MAX_BYTES)
        asyncio.run(log.rotate_if_full())
        engine.write(b"x")
        asyncio.run(log.rotate_if_full())
        engine.write(b"next")
    assert log.path.read_bytes() == b"next"
    older = (tmp_path / "a.log.1").stat()
    assert (older.st_size, older.st_mode & 0o777) == (MAX_BYTES + 1, 0o600)


def test_requests_wait_for_a_start_that_is_reported_and_bounded(tmp_path):
    models = {"slow": {"model": "m", "args": ["--wait-for", "go"]}}
    with serving(tmp_path, models, wait=False, start_timeout=1.5) as server:
        assert server.http.get("/health").status_code == 503
        assert "`start_timeout`" in server.complete("slow").json()["error"]["message"]
        server.write(models, start_timeout=60)
        assert server.kvctl("reload").exit_code == 0
        wait_until(lambda: server.states()["slow"] == "starting")
        wait_until(lambda: "slow: importing vLLM" in server.output)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.complete, "slow")
            wait_until(lambda: server.engines()["slow"]["queued"])
            (tmp_path / "go").touch()
            assert reply.result().status_code == 200


def test_models_are_placed_by_free_memory_unless_they_name_devices(tmp_path):
    models = {
        "first": PLAIN,
        "second": PLAIN,
        "pinned": PLAIN | {"devices": [0]},
        "wide": PLAIN | {"args": ["-tp", "2"]},
    }
    with serving(tmp_path, models, gpus=[10, 80, 70]) as server:
        placed = {name: server.echo(name)["env"]["CUDA_VISIBLE_DEVICES"] for name in models}
        assert list(placed.values()) == ["GPU-1", "GPU-2", "GPU-0", "GPU-1,GPU-2"]
        assert "--enable-sleep-mode" in server.echo("first")["argv"]


def test_the_launcher_loads_neither_torch_nor_cuda(shared):
    libraries = " ".join(each.path for each in psutil.Process(shared.process.pid).memory_maps())
    assert "grpc" in libraries and "libtorch" not in libraries and "libcuda" not in libraries


def test_a_file_is_served_only_once(shared, monkeypatch):
    monkeypatch.setenv("KVCACHED_DIR", shared.env["KVCACHED_DIR"])
    with pytest.raises(RuntimeError, match="being served already"), rendezvous.claim(shared.file):
        pass
    assert shared.complete("one").status_code == 200
