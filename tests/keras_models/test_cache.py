"""When a preset is converted again, and what becomes of the earlier copy."""

import pytest

from kvcached.keras_models import cache
from tests.support.remote import remote_process


def converted(preset, root):
    cache.root = lambda: root
    return cache.converted(str(preset), "float32", lambda *args: (args[2] / "graph.py").touch())


@pytest.fixture
def engines():
    with remote_process() as first, remote_process() as second:
        yield first, second


def test_an_edit_makes_a_new_copy_and_the_old_one_stays_while_an_engine_uses_it(engines, tmp_path):
    (preset := tmp_path / "preset").mkdir()
    (preset / "config.json").write_text("1")
    first, second = engines
    old = first(converted, preset, tmp_path / "cache")
    assert second(converted, preset, tmp_path / "cache") == old
    (preset / "config.json").write_text("22")
    new = second(converted, preset, tmp_path / "cache")
    assert new != old and (old / "graph.py").exists()
    assert first(converted, preset, tmp_path / "cache") == new
    assert list(new.parent.iterdir()) == [new]


def test_a_folder_named_like_a_built_in_preset_is_converted_by_its_path(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "root", lambda: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (preset := tmp_path / "gpt2_base_en").mkdir()
    sources = []
    cache.converted(preset.name, "float32", lambda source, *_: sources.append(source))
    assert sources == [str(preset.resolve())]
