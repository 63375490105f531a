"""The tests of the native core and the Python API, over a build with each sanitizer."""

import shutil
import site

import pytest

from tests.release.environment import ROOT, Environment, run

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

TESTS = [
    "tests/release/test_native_threads.py",
    "tests/memory/test_native.py",
    "tests/api/test_block_pool.py",
    "tests/api/test_buffer.py",
    "tests/api/test_tenant.py",
]
# These measure resident memory, which a sanitizer's shadow adds to.
LEFT_OUT = "not comes_and_goes"


@pytest.mark.parametrize(("checks", "runtime"), [("address,undefined", "asan"), ("thread", "tsan")])
def test_the_sanitizer_reports_nothing(checks, runtime, tmp_path):
    environment = Environment(tmp_path)
    settings = "cmake.build-type=RelWithDebInfo", "install.strip=false"
    environment.install(
        "uv",
        *("--no-deps", "--reinstall", ROOT, *(f"-C{each}" for each in settings)),
        f"-Ccmake.define.CMAKE_CXX_FLAGS=-fsanitize={checks}",
    )
    (environment.packages / "others.pth").write_text(site.getsitepackages()[0])
    [native] = environment.packages.glob("kvcached/memory/*.so")
    assert f"__{runtime}_init".encode() in native.read_bytes()

    # A copy, or the checkout's package would be imported in place of this build.
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # Python is not C++, so the runtime would not find the exception functions that it wraps.
    libraries = [
        run("c++", f"-print-file-name=lib{name}.so", cwd=tmp_path).strip()
        for name in (runtime, "stdc++")
    ]
    # Python keeps much until it exits, and one test expects a hole to fault.
    options = f"log_path={tmp_path}/report:handle_segv=0"
    try:
        run(
            *("setarch", "--addr-no-randomize", "env", f"LD_PRELOAD={' '.join(libraries)}"),
            *(environment.python, "-m", "pytest", "-p", "no:cacheprovider", "-q"),
            *("-m", "not engine and not gpu", "-k", LEFT_OUT),
            *TESTS,
            cwd=tmp_path,
            ASAN_OPTIONS=f"{options}:detect_leaks=0",
            UBSAN_OPTIONS=options,
            TSAN_OPTIONS=f"{options}:die_after_fork=0",
        )
    finally:
        assert not (reports := [path.read_text() for path in tmp_path.glob("report.*")]), reports[0]
