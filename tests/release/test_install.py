"""Installing as a stranger would: outside the checkout, and with no pins. Git installs HEAD."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.release.environment import ROOT, UV, Environment, run
from tests.serve.harness import serving
from tests.support.remote import remote_process
from tests.support.tiny_models import tiny_model

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]

USE_THE_API = """
import kvcached
with kvcached.Tenant(device="cpu") as tenant:
    buffer = tenant.buffer("1GiB")
    buffer.commit(0, "1MiB")
    print(tenant.used_bytes, type(buffer.__dlpack__()).__name__)
"""


def build(folder, *options):
    """By way of the source archive, which shows that it is complete."""
    run(*UV, "build", "--out-dir", folder, *options, ROOT, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with remote_process() as call:
        return call(tiny_model, "llama", tmp_path_factory.mktemp("model"))


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


def install(environment, installer, source, extras, request):
    if source == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        environment.install(installer, f"kvcached[{extras}] @ git+file://localhost{ROOT}")
    else:
        # With no compiler to be found.
        wheel = request.getfixturevalue("wheel")
        environment.install(installer, f"{wheel}[{extras}]", PATH=str(environment.bin))


def check_of_a_plain_model(environment):
    (file := environment.folder / "plain.yaml").write_text("models: {m: {model: some/model}}")
    return "serve", "--check", file


def assert_serves_elastically(environment, model, *args):
    models = {"m": {"model": str(model), "args": ["--max-model-len", "512", *args]}}
    env = {
        "KVCACHED_CPU": "1",
        "PYTHONPATH": "",
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_CACHE_ROOT": str(environment.folder / "cache"),
    }
    kvctl = environment.bin / "kvctl"
    with serving(environment.folder, models, real=True, env=env, kvctl=kvctl) as server:
        before = server.tenants()["m"].used_bytes
        for token in range(3):
            reply = server.complete("m", [token] * 400, max_tokens=4, ignore_eos=True)
            assert reply.json()["usage"]["completion_tokens"] == 4
        grown = server.tenants()["m"]
        maps = Path(f"/proc/{grown.pid}/maps").read_text()
        assert f"{environment.packages}/kvcached/memory/_native" in maps
        environment.run("kvctl", "trim", "m", **server.env)
        assert max(before, server.tenants()["m"].used_bytes) < grown.used_bytes


@pytest.mark.engine
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment_serves(environment, source, model, request):
    install(environment, "uv", source, "vllm,serve", request)
    assert_serves_elastically(environment, model, "--skip-tokenizer-init")


@pytest.mark.engine
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_environment_with_vllm_keeps_its_packages_and_serves(
    environment, source, model, request
):
    environment.install("uv", f"vllm=={version('vllm')}")
    before = environment.versions()
    install(environment, "pip", source, "serve", request)
    assert before.items() <= environment.versions().items()
    assert_serves_elastically(environment, model, "--skip-tokenizer-init")


@pytest.mark.engine
def test_a_preset_is_served_beside_the_tensorflow_that_pip_brings(environment, request):
    environment.install("uv", f"vllm=={version('vllm')}")
    install(environment, "pip", "wheel", "serve,keras", request)
    assert "tensorflow" in environment.versions()
    assert_serves_elastically(environment, "keras_hub:hf://distilbert/distilgpt2")


def test_all_extras_can_be_had_together(environment, wheel):
    environment.install("uv", "--dry-run", f"{wheel}[vllm,serve,kserve,keras,cupy,ray]")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_base_is_light_and_a_missing_extra_names_a_command_that_works(
    environment, wheel, installer, ledger
):
    before = environment.versions()
    environment.install(installer, wheel, PATH=str(environment.bin))
    added = environment.versions().keys() - before.keys()
    assert len(added) <= 16 and not added & {"torch", "vllm", "numpy", "aiohttp"}
    assert environment.run("python", "-c", USE_THE_API) == "1048576 PyCapsule\n"
    assert environment.run("kvctl", "list", "--json") == "[]\n"

    check = check_of_a_plain_model(environment)
    refused = subprocess.run([environment.bin / "kvctl", *check], capture_output=True, text=True)
    [command] = re.findall(r"Run: (.*)", refused.stderr)
    assert command.startswith(installer)
    path = f"{environment.bin}:{Path(sys.executable).parent}"
    venv = str(environment.bin.parent)
    run("/bin/sh", "-c", command, cwd=environment.folder, PATH=path, VIRTUAL_ENV=venv)
    assert "valid" in environment.run("kvctl", *check)
    preset = [environment.bin / "kvctl", "serve", "--check", ROOT / "examples/models.yaml"]
    assert "[keras]" in subprocess.run(preset, capture_output=True, text=True).stderr


@pytest.mark.parametrize("source", ["git", "editable"])
def test_the_command_for_an_extra_keeps_to_where_the_copy_came_from(environment, source):
    url = f"git+{ROOT.as_uri()}" if source == "git" else f"--editable={ROOT}"
    environment.install("pip", url)
    ask = "from kvcached.extras import install_command; print(install_command('serve'))"
    command = environment.run("python", "-c", ask)
    environment.run(*shlex.split(command))
    assert "valid" in environment.run("kvctl", *check_of_a_plain_model(environment))
    again = environment.run("python", "-c", ask)
    assert again == command and str(ROOT) in command


def test_the_wheel_holds_the_package_and_links_only_the_c_runtimes(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    for pattern in ("*.dist-info/licenses/LICENSE", "kvcached/py.typed", "kvcached/**/*.jinja"):
        assert list(tmp_path.glob(pattern))
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} == {"kvcached"}
    [native] = tmp_path.rglob("*.so")
    needed = re.findall(r"NEEDED.*\[(lib[\w+]+|ld)", run("readelf", "-d", native, cwd=tmp_path))
    assert {"libc"} <= set(needed) <= {"libc", "libm", "libgcc_s", "libstdc++", "ld"}


def test_from_python_3_12_on_the_wheel_has_the_stable_abi(tmp_path, ledger):
    found = subprocess.run([*UV, "python", "find", "--system", ">=3.12"], capture_output=True)
    if found.returncode:
        pytest.skip("no Python 3.12 or later on PATH")
    python = found.stdout.decode().strip()
    wheel = build(tmp_path, "--python", python)
    assert "-cp312-abi3-" in wheel.name
    environment = Environment(tmp_path, python)
    environment.install("pip", wheel)
    assert list(environment.packages.glob("kvcached/memory/_native.abi3.so"))
    assert environment.run("python", "-c", USE_THE_API) == "1048576 PyCapsule\n"
