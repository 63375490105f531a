import gzip
import json
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvcached.serve.gateway import ROUTES
from tests.serve.conftest import KEY
from tests.support.waiting import wait_until


def test_every_inference_route_goes_to_the_model_that_is_named(shared):
    for path in set(ROUTES) - {"/v1/completions"}:
        for name in ("one", "org/batched"):
            echo = shared.http.post(f"{path}?x=%20", json={"model": name}).json()
            assert (echo["name"], echo["path"]) == (name, f"{path}?x=%20")


def test_a_form_with_audio_is_routed_by_its_model_field(shared):
    files = {"file": ("a.wav", b'name="model"\r\n\r\none' * 100_000)}
    reply = shared.http.post("/v1/audio/transcriptions", files=files, data={"model": "pair"})
    assert reply.json()["name"] == "pair"
    assert reply.json()["size"] == int(reply.request.headers["content-length"])


def test_an_adapter_is_listed_and_routed_to_its_model(shared):
    listed = [card["id"] for card in shared.http.get("/v1/models").json()["data"]]
    assert listed == ["one", "one-lora", "pair", "org/batched"]
    assert shared.echo("one-lora")["name"] == "one"
    assert shared.http.get("/v1/models/org/batched").json()["state"] == "ready"


def test_an_unknown_model_gets_a_404_that_lists_the_known_ones(shared):
    reply = shared.complete("nope")
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (404, "model_not_found")
    assert "one, one-lora, pair, org/batched" in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"model": 1}', b'{"model": "\xff"}', b"{}"])
def test_a_body_that_names_no_model_gets_a_400(shared, body):
    reply = shared.http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_backends_400_passes_through_unchanged(shared):
    reply = shared.complete("one", "refuse")
    assert (reply.status_code, reply.headers["x-mock"]) == (400, "yes")
    assert reply.content == b'{"error": {"message": "too long", "code": 400}}'


def test_a_2_mb_body_passes_both_ways(shared):
    word = "x" * (2 << 20)
    assert shared.complete("one", word).json()["choices"][0]["text"] == f" {word}"


def test_a_body_over_the_limit_gets_a_413_however_it_is_sent(shared):
    body = json.dumps({"model": "one", "prompt": "x" * (5 << 20)}).encode()
    for options in (
        {"content": body},
        {"content": iter([body])},
        {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
    ):
        reply = shared.http.post("/tokenize", **options)
        assert reply.status_code == 413
        assert "4.0 MiB" in reply.json()["error"]["message"]


def test_two_replicas_both_get_traffic(shared):
    assert len({shared.echo("pair")["pid"] for _ in range(4)}) == 2


def test_a_busy_replica_is_passed_over(shared, tmp_path):
    with shared.held_stream("pair", tmp_path / "gate") as finish:
        assert len({shared.echo("pair")["pid"] for _ in range(4)}) == 1
        finish()


def test_a_stored_response_is_found_on_the_replica_that_holds_it(shared):
    pid = shared.http.post("/v1/responses", json={"model": "pair"}).json()["pid"]
    follow_up = {"model": "pair", "previous_response_id": f"resp_{pid}"}
    for _ in range(2):
        assert shared.http.post("/v1/responses", json=follow_up).json()["pid"] == pid
    assert shared.http.get(f"/v1/responses/resp_{pid}").json()["pid"] == pid
    assert shared.http.post(f"/v1/responses/resp_{pid}/cancel").json()["pid"] == pid
    assert shared.http.get("/v1/responses/resp_0").status_code == 404


def test_a_stream_arrives_before_it_ends_and_is_cancelled_when_the_client_leaves(shared, tmp_path):
    with shared.held_stream("one", tmp_path / "gate"):
        assert shared.engines()["one"]["in_flight"] == 1
    wait_until(lambda: f"aborted hold {tmp_path}" in shared.log("one"))
    assert shared.engines()["one"]["in_flight"] == 0


def test_a_plain_request_is_cancelled_when_the_client_leaves(shared, tmp_path):
    body = json.dumps({"model": "one", "prompt": f"hold {tmp_path}/gate"})
    head = f"Host: x\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(shared.address.split(":")) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: f"began hold {tmp_path}" in shared.log("one"))
    wait_until(lambda: f"aborted hold {tmp_path}" in shared.log("one"))


@pytest.mark.parametrize(
    "path",
    [
        *("/sleep", "/wake_up", "/collective_rpc", "/server_info", "/update_weights", "/reload"),
        *("/v1/load_lora_adapter", "/tokenize/%2e%2e/sleep", "/v1/responses/..%2f..%2fsleep"),
        "/v1/responses/..%2f..%2fsleep%3f/cancel",
    ],
)
def test_development_routes_cannot_be_reached(shared, path):
    assert shared.http.post(path, json={"model": "one"}).status_code == 404
    assert shared.http.get(path).status_code == 404


def test_everything_but_health_needs_a_key_which_no_engine_sees(shared):
    with httpx.Client(base_url=shared.url, trust_env=False) as client:
        for headers in ({}, {"Authorization": "Bearer no"}, {"Authorization": b"Bearer \xff"}):
            for path in ("/v1/models", "/metrics", "/v2/models/one", "/tokenize"):
                assert client.get(path, headers=headers).status_code == 401
        assert client.get("/health").raise_for_status().json() == {"status": "serving"}
        echo = client.post("/v1/messages", json={"model": "one"}, headers={"x-api-key": KEY})
    assert echo.status_code == 200 and KEY not in echo.text
    assert KEY not in json.dumps(shared.echo("one"))


def test_metrics_of_all_engines_are_merged_into_one_page(shared):
    families = list(text_string_to_metric_families(shared.http.get("/metrics").text))
    [served] = [family for family in families if family.name == "served"]
    by_replica = {sample.labels["replica"]: sample.value for sample in served.samples}
    assert by_replica == {"one": 7, "pair": 7, "pair@2": 7, "org/batched": 7}
    assert "kvcached_gateway_in_flight" in {family.name for family in families}


def test_arguments_reach_the_engine_as_they_are_and_not_through_a_shell(shared):
    assert shared.echo("one")["argv"][-1] == "$(touch pwned); `id`"
    assert not (shared.folder / "pwned").exists()


def test_engines_load_only_the_plugins_that_they_need(shared):
    assert shared.echo("one")["env"]["VLLM_PLUGINS"] == "kvcached,kvcached_cpu"
    assert shared.echo("org/batched")["env"]["VLLM_PLUGINS"].endswith("_cpu,kvcached_keras")
    assert "models run on the CPU (KVCACHED_CPU=1)" in shared.output


def test_the_sockets_are_private(shared):
    argv = shared.echo("one")["argv"]
    folder = shared.folder.joinpath(argv[argv.index("--uds") + 1]).parent
    assert (folder / "control.sock").is_socket()
    assert folder.stat().st_mode & 0o777 == 0o700
