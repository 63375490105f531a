import os
import subprocess
import sys

import pytest

from kvcached import SettingError
from kvcached.allow_list import complete
from kvcached.settings import Settings, unknown_variables
from kvcached.sizes import GiB, MiB, parse_size
from kvcached.switches import switch


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512M", 512 * MiB),
        ("2G", 2 * GiB),
        ("2GiB", 2 * GiB),
        ("2Gi", 2 * GiB),
        (" 1.5 gb ", 1536 * MiB),
        (".5g", 512 * MiB),
        ("4096", 4096),
        (4096, 4096),
        ("100 B", 100),
        ("25%", 20 * GiB),
        ("12.5 %", 10 * GiB),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text).of(80 * GiB) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "1.5", "1,5G", "101%", "2 GiBs", "9999T", "nan"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(SettingError, match="512M"):
        parse_size(text)


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("KVCACHED_LIMIT", "lots", "512M"),
        ("KVCACHED_BUDGET", "0.5", "25%"),
        ("KVCACHED_WEIGHT", "0", "above 0"),
        ("KVCACHED_WEIGHT", "nan", "above 0"),
        ("KVCACHED_GPU_UTILIZATION", "95", "0.01 to 1"),
        ("KVCACHED_IDLE_RELEASE", "5m", "seconds"),
        ("KVCACHED_MAX_CACHED_TOKENS", "1.5", "whole number"),
        ("KVCACHED_IPC_NAME", "a\x1b[2Jb", "letters"),
    ],
)
def test_a_bad_setting_names_itself_its_value_and_what_is_accepted(name, value, accepted):
    with pytest.raises(SettingError) as error:
        Settings.from_environment({name: value})
    assert f"{name}={value!r}" in str(error.value)
    assert accepted in str(error.value)


def test_empty_and_none_mean_the_default():
    environ = {"KVCACHED_LIMIT": "None", "KVCACHED_FLOOR": " ", "KVCACHED_MAX_CACHED_TOKENS": "-1"}
    assert Settings.from_environment(environ | {"KVCACHED_GPU_UTILIZATION": "95%"}) == Settings()


def test_switches_take_any_case_and_refuse_other_words():
    assert all(switch("S", {"S": word}) for word in ("1", "TRUE", "Yes", " on"))
    assert not any(switch("S", {"S": word}) for word in ("0", "False", ""))
    with pytest.raises(ValueError, match="S='ture'"):
        switch("S", {"S": "ture"})


def test_unknown_variables_are_found():
    environ = dict.fromkeys(["KVCACHED_AUTOPATCH", "KVCACHED_LIMIT", "KVCACHED_LIMT", "PATH"], "1")
    assert unknown_variables(environ) == ["KVCACHED_LIMT"]


@pytest.mark.parametrize(("enable", "after"), [("true", "other,kvcached"), ("0", "other")])
def test_the_switch_adds_the_plugin_to_an_allow_list(monkeypatch, enable, after):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    monkeypatch.setenv("ENABLE_KVCACHED", enable)
    complete()
    assert os.environ["VLLM_PLUGINS"] == after


def test_with_the_switches_off_the_entry_points_import_next_to_nothing():
    code = """
import sys
from importlib.metadata import distribution
for entry in distribution("kvcached").entry_points:
    if entry.name in ("kvcached", "kvcached_cpu"):
        assert entry.load()() is None
print(*sorted(name for name in sys.modules if name.startswith(("kvcached.", "torch", "vllm"))))
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert loaded == [f"kvcached.{x}" for x in ("allow_list", "cpu_platform", "engine", "switches")]
