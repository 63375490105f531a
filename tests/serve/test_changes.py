import signal

import pytest

from tests.serve.harness import serving
from tests.support.waiting import wait_until

MODELS = {"steady": {"model": "m"}, "other": {"model": "m", "args": ["--weights", "1"]}}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("changes"), MODELS, gpus=[1]) as server:
        yield server


@pytest.fixture
def server(running, tmp_path):
    """Whatever a test changes, a stream from the model `steady` stays unbroken."""
    with running.held_stream("steady", tmp_path / "steady") as finish:
        yield running
        running.write(MODELS)
        assert running.kvctl("reload").exit_code == 0
        finish()
    assert running.states() == {"steady": "ready", "other": "ready"}


def pids(server):
    return {name: engine["pid"] for name, engine in server.engines().items()}


def test_a_model_is_added_and_another_removed_while_a_third_streams(server):
    added = server.kvctl("add", "new", "m", "--env", "A=b=c", "--", "--max-model-len", "8")
    assert added.exit_code == 0
    echo = server.echo("new")
    assert (echo["env"]["A"], echo["argv"][-2:]) == ("b=c", ["--max-model-len", "8"])
    assert server.kvctl("remove", "other", "--file", server.file).exit_code == 0
    assert server.complete("other").status_code == 404
    assert server.kvctl("reload").exit_code == 0
    assert pids(server).keys() == {"steady", "other", "new"}
    assert server.kvctl("remove", "new").exit_code == 0


def test_mistaken_commands_say_why_and_change_nothing(server):
    before = pids(server)
    for words, status, message in [
        (("add", "other", "m"), 2, "served already"),
        (("add", "new", "m", "--floor", "lots"), 2, "floor"),
        (("add", "new", "broken"), 1, "ValueError: no such"),
        (("remove", "nope"), 2, "The models are: steady, other"),
        (("sleep", "nope"), 2, "does not exist"),
        (("wake", "other", "--file", "elsewhere.yaml"), 1, "elsewhere.yaml"),
    ]:
        result = server.kvctl(*words)
        assert result.exit_code == status and message in result.stderr
    assert pids(server) == before


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        ({"steady": {"modle": "m"}}, {}, "Did you mean `model`"),
        ({}, {"listen": 1}, "`listen` cannot change"),
        ({"steady": MODELS["steady"], "renamed": {"model": "broken"}}, {}, "no such"),
        (MODELS | {"other": MODELS["other"] | {"floor": "1T"}}, {}, "do not fit"),
    ],
)
def test_a_bad_edit_leaves_the_running_set_as_it_was(server, models, settings, message):
    before = pids(server)
    server.write(models, **settings)
    result = server.kvctl("reload")
    assert result.exit_code and message in result.stderr
    assert pids(server) == before


def test_a_model_whose_new_settings_do_not_start_goes_back_to_its_old_ones(server):
    server.write(MODELS | {"other": {"model": "broken"}})
    assert server.kvctl("reload").exit_code == 1
    assert server.echo("other")["argv"][-2:] == ["--weights", "1"]


def test_limits_and_replicas_change_with_no_restart(server):
    pid = pids(server)["other"]
    changes = {"floor": "1M", "limit": "2M", "weight": 3, "replicas": 2}
    server.write(MODELS | {"other": MODELS["other"] | changes})
    reloads = server.output.count("Reloaded")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.output.count("Reloaded") > reloads)
    tenants = {(t.floor_bytes, t.limit_bytes, t.weight) for t in server.tenants().values()}
    assert tenants == {(1 << 20, 2 << 20, 3)}
    assert server.tenants().keys() == {"other", "other@2"}
    assert pids(server)["other"] == pid
