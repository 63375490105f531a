import os
import subprocess
import sys


def run(code, switch):
    env = {**os.environ, "KVCACHED_CPU": switch}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_switched_off_it_imports_nothing_heavy():
    code = (
        "import sys; from kvcached.cpu_platform import register;"
        "print(register(), {'torch', 'vllm'} & set(sys.modules))"
    )
    assert run(code, "0").stdout == "None set()\n"


def test_a_bad_value_stops_vllm_with_its_message():
    result = run("from vllm.platforms import current_platform", "maybe")
    assert result.returncode == 1
    assert "KVCACHED_CPU='maybe' is not valid" in result.stderr
