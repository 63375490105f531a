"""The `KVCACHED_*` variables, parsed once into a frozen object."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvcached.errors import SettingError
from kvcached.sizes import ACCEPTED, Size, parse_size

NAME_CHARACTERS = r"\w.:@+/-"
MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class Settings:
    name: str | None = None
    floor: Size = field(default_factory=Size)
    limit: Size | None = None
    weight: float = 1.0
    utilization: float = 0.95
    budget: Size | None = None
    idle_release: float = 300.0
    max_cached_tokens: int | None = None
    wait_timeout: float = 120.0
    folder: Path | None = None

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        values = {}
        for variable, (key, _, _) in _VARIABLES.items():
            if text := environ.get(variable, "").strip():
                values[key] = parse_setting(key, text, label=variable)
        return cls(**values)


def parse_setting(key: str, value: object, label: str | None = None) -> Any:
    """Read `value` as the field `key` of Settings. Errors call it `label`."""
    parse, accepted = next((p, a) for k, p, a in _VARIABLES.values() if k == key)
    try:
        return parse(str(value).strip())
    except ValueError:
        raise SettingError(f"{label or key}={value!r} is not valid: use {accepted}.") from None


def unknown_variables(environ: Mapping[str, str] = os.environ) -> list[str]:
    known = {*_VARIABLES, "KVCACHED_CPU", "KVCACHED_AUTOPATCH"}
    return sorted(name for name in environ if name.startswith("KVCACHED_") and name not in known)


def _name(text: str) -> str:
    if not re.fullmatch(f"[{NAME_CHARACTERS}]{{1,{MAX_NAME_LENGTH}}}", text):
        raise ValueError
    return text


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() == "none" else parse(text)


def _number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not lowest <= (number := float(text)) <= highest:
            raise ValueError
        return number

    return parse


def _share(text: str) -> float:
    return _number(1, 100)(text[:-1]) / 100 if text.endswith("%") else _number(0.01, 1)(text)


def _tokens(text: str) -> int | None:
    if (count := int(text)) < -1:
        raise ValueError
    return None if count == -1 else count


_SIZE_OR_NONE = _or_none(parse_size), f"{ACCEPTED}, or none"
_VARIABLES: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "KVCACHED_IPC_NAME": ("name", _name, f"up to {MAX_NAME_LENGTH} letters, digits and _.:@+/-"),
    "KVCACHED_FLOOR": ("floor", parse_size, ACCEPTED),
    "KVCACHED_LIMIT": ("limit", *_SIZE_OR_NONE),
    "KVCACHED_WEIGHT": ("weight", _number(1e-6, 1e6), "a number above 0, up to a million"),
    "KVCACHED_GPU_UTILIZATION": ("utilization", _share, "a share from 0.01 to 1, or 1% to 100%"),
    "KVCACHED_BUDGET": ("budget", *_SIZE_OR_NONE),
    "KVCACHED_IDLE_RELEASE": (
        "idle_release",
        _number(0, float("inf")),
        "a number of seconds, or inf for never",
    ),
    "KVCACHED_MAX_CACHED_TOKENS": (
        "max_cached_tokens",
        _or_none(_tokens),
        "a whole number of tokens, or none",
    ),
    "KVCACHED_WAIT_TIMEOUT": ("wait_timeout", _number(0.1, 86400), "0.1 to 86400 seconds"),
    "KVCACHED_DIR": ("folder", lambda text: Path(text).expanduser().absolute(), "a folder"),
}
