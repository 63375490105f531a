"""Real engines on the CPU platform, whose ranks sit on two machines or serve as replicas."""

import json
import site
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvcached
from kvcached.sizes import MiB
from tests.support.ledger import squeezed, tenant
from tests.support.waiting import wait_until

from .servers import ARGS, ELASTIC, Server, request_for, tiny_prompts

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.timeout(900)]
needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")

ON_RAY = "--distributed-executor-backend=ray"
REPLICAS_ON_RAY = "-dp=2", "-dpl=1", "--data-parallel-backend=ray", "--api-server-count=1"
POST = """
import httpx, json, sys
url, body, answer = sys.argv[1:]
open(answer, "w").write(httpx.post(url, json=json.loads(body), timeout=200).text)
"""


def check_forced_growth_and_reclaim(server, nodes, expected, **headers):
    """Commands reach only the ranks of the node on which they are given."""
    for node in nodes:
        with node.looking():
            with squeezed("model", ["64M", "2M"]) as sizes:
                assert server.tokens(**headers) == expected
                wait_until(lambda: len(sizes) > 2)
            kvcached.set_limit("model", None)
    assert server.tokens(**headers) == expected


def check_that_trimming_one_node_trims_both(first, second):
    with second.looking():
        grown = tenant("model").used_bytes
        assert kvcached.trim("model")[0].used_bytes < grown / 4
    with first.looking():
        wait_until(lambda: tenant("model").cached_bytes == 0)


def check_that_a_neighbour_takes_the_cache(node):
    """The engine is idle, so only the bell can tell its scheduler."""
    with node.looking():
        cached = tenant("model").used_bytes
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KVCACHED_BUDGET", str(cached + MiB))
            with kvcached.Tenant("job", device="cpu") as job:
                job.buffer("1G").commit(0, cached)
                assert tenant("model").used_bytes <= MiB < cached


@needs_ray
@pytest.mark.parametrize("split", ["-tp=2", "-pp=2"])
def test_an_engine_across_two_ray_nodes_gives_stocks_tokens(nodes, stock, split):
    model, expected = stock("gemma3")
    for node in nodes:
        node.start_ray("--num-gpus=1")
    server = Server(nodes[0], model, ON_RAY, split, env=ELASTIC | {"KVCACHED_WEIGHT": "3"}).ready()
    for node in nodes:
        with node.looking():
            assert [(each.ipc, each.weight) for each in kvcached.tenants()] == [("model", 3)]
    check_forced_growth_and_reclaim(server, nodes, expected)
    check_that_a_neighbour_takes_the_cache(nodes[1])
    assert server.tokens() == expected
    check_that_trimming_one_node_trims_both(*nodes)


@needs_ray
def test_data_parallel_ranks_on_two_ray_nodes_are_elastic(nodes, stock):
    model, expected = stock("llama")
    for node in nodes:
        node.start_ray("--num-gpus=1")
    env = ELASTIC | {"KVCACHED_DIR": None}
    server = Server(nodes[0], model, *REPLICAS_ON_RAY, env=env).ready()
    check_forced_growth_and_reclaim(server, nodes, expected)


@pytest.fixture
def python_without_kvcached(tmp_path):
    venv.create(folder := tmp_path / "bare", symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for each in Path(site.getsitepackages()[0]).iterdir():
        if "kvcached" not in each.name:
            (packages / each.name).symlink_to(each)
    return folder / "bin/python"


@needs_ray
def test_a_ray_node_without_kvcached_is_named(nodes, stock, python_without_kvcached):
    model, _ = stock("llama")
    nodes[0].start_ray("--num-gpus=1")
    nodes[1].start_ray("--num-gpus=1", python=python_without_kvcached)
    for args in ((ON_RAY, "-tp=2"), REPLICAS_ON_RAY):
        before = len(nodes[0].log)
        assert Server(nodes[0], model, *args).process.wait(300)
        assert f"The Ray node {nodes[1].address} lacks kvcached" in nodes[0].log[before:]


def start_on_both(nodes, model, envs=(ELASTIC, ELASTIC)):
    args = "-tp=2", "--nnodes=2", f"--master-addr={nodes[0].address}"
    follower = Server(nodes[1], model, *args, "--node-rank=1", "--headless", env=envs[1])
    return Server(nodes[0], model, *args, env=envs[0]), follower


def test_an_engine_across_two_nodes_without_ray_gives_stocks_tokens_until_one_dies(nodes, stock):
    model, expected = stock("gemma3")
    server = start_on_both(nodes, model)[0].ready()
    check_forced_growth_and_reclaim(server, nodes, expected)
    check_that_a_neighbour_takes_the_cache(nodes[1])
    assert server.tokens() == expected
    check_that_trimming_one_node_trims_both(*nodes)
    nodes[1].close()
    with nodes[0].looking():
        wait_until(lambda: not kvcached.tenants(), timeout=100)
    assert "A worker of model has gone" in nodes[0].log


@pytest.mark.parametrize("forgetful", [0, 1])
def test_a_node_that_was_not_switched_on_stops_the_start(nodes, stock, forgetful):
    envs = [ELASTIC, ELASTIC]
    envs[forgetful] = {"KVCACHED_CPU": "1"}
    servers = start_on_both(nodes, stock("llama")[0], envs)
    assert servers[1 - forgetful].process.wait(300)
    assert f"Rank {forgetful} of 2 has not started with kvcached" in nodes[1 - forgetful].log


def pids_in_metrics(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    sizes = [family for family in families if family.name == "kvcached_bytes"]
    return {sample.labels["pid"] for family in sizes for sample in family.samples}


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"], ids=["independent", "lock-step"])
def test_data_parallel_ranks_are_one_tenant_and_give_stocks_tokens(nodes, stock, kind):
    model, expected = stock(kind)
    experts = "--worker-extension-cls=tests.cluster.experts.Extension"
    server = Server(nodes[0], model, "-dp=2", experts).ready()
    check_forced_growth_and_reclaim(server, nodes[:1], expected)
    check_forced_growth_and_reclaim(server, nodes[:1], expected, **{"X-data-parallel-rank": "1"})
    assert len(pids_in_metrics(server)) == 2
    with nodes[0].looking():
        (both,) = kvcached.set_limit("model", "1M")
    assert both.used_bytes <= both.limit_bytes == 2 * MiB


def tokens_from(node, prefix="", **fields):
    """From the server on the node's port 8000."""
    url, answer = f"http://127.0.0.1:8000{prefix}/v1/completions", node.ledger.with_name("answer")
    body = json.dumps(request_for(tiny_prompts()) | fields)
    node.run(sys.executable, "-c", POST, url, body, answer)
    return [choice["token_ids"] for choice in json.loads(answer.read_text())["choices"]]


def test_the_gateway_serves_a_data_parallel_model_under_its_name(nodes, stock, tmp_path):
    model, expected = stock("llama")
    chat = {"model": str(model), "limit": "1M", "args": [*ARGS, "-dp=2"]}
    config = {"listen": "127.0.0.1:8000", "models": {"chat": chat}}
    (path := tmp_path / "models.yaml").write_text(json.dumps(config))
    kvctl = "from kvcached.cli.kvctl import app; app()"
    gateway = nodes[0].start(sys.executable, "-c", kvctl, "serve", path, KVCACHED_CPU="1")
    with nodes[0].looking():
        wait_until(lambda: gateway.poll() or getattr(tenant("chat"), "state", "") == "idle", 500)
        assert tokens_from(nodes[0], model="chat") == expected
        assert MiB < tenant("chat").used_bytes <= 2 * MiB


@needs_ray
def test_ray_serve_packs_elastic_models_onto_each_node(nodes, stock):
    model, expected = stock("llama")
    names = "a", "b", "c"
    for node in nodes:
        node.start_ray("--num-gpus=1", KVCACHED_CPU="1", KVCACHED_BUDGET="4M")
    models = [f"{name}={model}" for name in names]
    nodes[0].run(sys.executable, "examples/ray_serve.py", *models, "--per-gpu=2", "--", *ARGS)

    def complete(name):
        return tokens_from(nodes[0], f"/{name}")

    def names_on(node):
        with node.looking():
            return [each.ipc for each in kvcached.tenants()]

    roomy, shared = sorted(nodes, key=lambda node: len(names_on(node)))
    assert (len(names_on(roomy)), sorted(names_on(roomy) + names_on(shared))) == (1, list(names))
    assert complete(*names_on(roomy)) == expected
    for name in names_on(shared):
        assert complete(name) == expected
        with shared.looking():
            assert tenant(name).used_bytes > 2 * MiB
            assert sum(each.used_bytes for each in kvcached.tenants()) <= 4 * MiB
