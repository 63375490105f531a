"""Commands for a tenant. They go through its doorbell, and it answers in its row."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvcached.settings import parse_setting
from kvcached.sizes import Size

ID_LENGTH = 12
_SETTABLE = ("floor", "limit", "weight")
_ANSWERS_KEPT = 4
_LONGEST_ERROR = 300

Answer = tuple[str, int, str]


class Command(NamedTuple):
    id: str
    changes: dict[str, Any]
    """Fields of the row."""
    trim: bool


def encode(command_id: str, changes: Mapping[str, object], trim: bool) -> bytes:
    """Raises SettingError for a value that the tenant would not accept."""
    for key, value in changes.items():
        parse_setting(key, value)
    # As text, since each rank reads a share as one of its own device.
    values = {key: str(value).strip() for key, value in changes.items()}
    return json.dumps({"id": command_id, "set": values, "trim": trim}).encode()


def decode(message: bytes, device_bytes: int) -> Command | None:
    try:
        sent = json.loads(message)
        values = {
            key: parse_setting(key, sent["set"][key]) for key in _SETTABLE if key in sent["set"]
        }
        changes = {k: v.of(device_bytes) if isinstance(v, Size) else v for k, v in values.items()}
        return Command(str(sent["id"])[:ID_LENGTH], changes, bool(sent["trim"]))
    except (ValueError, KeyError, TypeError):
        return None


def answered(earlier: tuple[Answer, ...], answer: Answer) -> tuple[Answer, ...]:
    """The row has room for one error's words. Whoever asked reads them within milliseconds."""
    kept = [(each, number, error and "it cannot hold.") for each, number, error in earlier]
    return (*kept, (answer[0], answer[1], answer[2][:_LONGEST_ERROR]))[-_ANSWERS_KEPT:]
