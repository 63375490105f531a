"""The kinds of value in the file that `kvctl serve` reads, as people type them."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo

from kvcached.settings import parse_setting
from kvcached.sizes import MiB, parse_size

_NAME = re.compile(r"\w[\w.:+/-]{0,59}")
_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_OUR_VARIABLES = {
    "ENABLE_KVCACHED": "kvctl serve always turns it on",
    "KVCACHED_IPC_NAME": "the model's key is its name",
    "KVCACHED_DIR": "set it for kvctl serve itself",
    "KVCACHED_CPU": "set it for kvctl serve itself",
    "VLLM_API_KEY": "set `api_keys`",
    "VLLM_SERVER_DEV_MODE": "the launcher needs it for sleep",
}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback


def _address(value: object) -> Address:
    host, _, port = str(value).strip().removeprefix("http://").rstrip("/").rpartition(":")
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host in ("", "localhost") else host.strip("[]"))
        if 0 <= int(port) < 1 << 16:
            return Address(str(ip), int(port))
    except ValueError:
        pass
    raise ValueError(f"{value!r} is not an address: use a port, or IP:PORT as in 127.0.0.1:8000.")


def _seconds(value: object) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(s|m|min|h|)", str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{value!r} is not a time above 0: use seconds, or 90s, 5m or 1h.")
    return float(match[1]) * _UNITS[match[2]]


def _body_bytes(value: str) -> int:
    if not 1024 <= (size := parse_size(value).bytes) <= 1024 * MiB:
        raise ValueError(f"{value!r} is not a size from 1KiB to 1GiB.")
    return size


def _setting(key: str) -> Callable[[str], str]:
    """Kept as text, since each engine reads a share as one of its own device."""

    def check(text: str) -> str:
        parse_setting(key, text)
        return text.strip()

    return check


def _listed(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError("a model's name is up to 60 letters, digits and _.:+/-.")
    return text


def _variable(name: str) -> str:
    if name in _OUR_VARIABLES:
        raise ValueError(f"this cannot be set here: {_OUR_VARIABLES[name]}.")
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("this is not the name of a variable.")
    return name


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("this holds a NUL character.")
    return text


def _keys(value: object) -> object:
    """A template that left the keys out must not open the server to everyone."""
    if value != [] and not _listed(value):
        raise ValueError("this is empty. Give a key, or remove the line to serve without one.")
    return _listed(value)


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text) or text.startswith("$"):
        raise ValueError(
            "a key is printable ASCII with no spaces. Variables are not expanded: to take the key "
            "from the environment, set VLLM_API_KEY."
        )
    return text


def beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / path.expanduser()


Seconds = Annotated[float, PlainValidator(_seconds)]
Text = Annotated[str, AfterValidator(_no_nul)]
FilePath = Annotated[Path, AfterValidator(beside_the_file)]
Listener = Annotated[Address, PlainValidator(_address)]
BodySize = Annotated[int, PlainValidator(_body_bytes)]
Name = Annotated[str, AfterValidator(_name)]
Variable = Annotated[str, AfterValidator(_variable)]
Devices = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_listed)]
Keys = Annotated[tuple[Annotated[str, AfterValidator(_key)], ...], BeforeValidator(_keys)]
Floor = Annotated[str, AfterValidator(_setting("floor"))]
Limit = Annotated[str, AfterValidator(_setting("limit"))]
Weight = Annotated[str, AfterValidator(_setting("weight"))]
Budget = Annotated[str, AfterValidator(_setting("budget"))]
