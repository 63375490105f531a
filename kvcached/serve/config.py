"""The file that `kvctl serve` reads."""

import difflib
import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kvcached import extras
from kvcached.errors import SettingError
from kvcached.serve import arguments
from kvcached.serve.document import Document, Place
from kvcached.settings import Settings, parse_setting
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
_SHAPES = {
    "missing": "this key is required.",
    "string_type": "expected one value. Put text with {, [ or a colon in quotes.",
    "tuple_type": "expected a list.",
    "dict_type": "expected `key: value` lines.",
    "model_type": "expected `key: value` lines.",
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


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / path.expanduser()


Seconds = Annotated[float, PlainValidator(_seconds)]
Text = Annotated[str, AfterValidator(_no_nul)]
FilePath = Annotated[Path, AfterValidator(_beside_the_file)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        optional = cls.model_fields.keys() - {"api_keys"}
        return {k: v for k, v in data.items() if v is not None or k not in optional}


class ModelSpec(_Section):
    model: Text
    floor: Annotated[str, AfterValidator(_setting("floor"))] | None = None
    limit: Annotated[str, AfterValidator(_setting("limit"))] | None = None
    weight: Annotated[str, AfterValidator(_setting("weight"))] | None = None
    devices: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_listed)] = ()
    replicas: int = Field(default=1, ge=1, le=64)
    env: dict[Annotated[str, AfterValidator(_variable)], Text] = Field(default_factory=dict)
    sleep_after: Seconds | None = None
    args: Annotated[tuple[Text, ...], BeforeValidator(arguments.split)] = ()
    triton_config: Any = None
    """The decoded ModelConfig. The file gives its path."""
    _folder: Path

    def model_post_init(self, context: Any) -> None:
        self._folder = (context or {}).get("folder", Path.cwd())

    @property
    def folder(self) -> Path:
        """What relative paths in `model` and `args` start from."""
        return self._folder

    def starts_like(self, other: "ModelSpec") -> bool:
        """Whether an engine that was started for one can serve the other."""
        keys = "model", "devices", "env", "args", "folder"
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    @field_validator("model")
    @classmethod
    def _check_model(cls, text: str, info: ValidationInfo) -> str:
        prefix, name = re.findall(r"(?s)^(keras_hub:|)(.*)", text.strip())[0]
        if not name or name.startswith("-"):
            raise ValueError("give a Hugging Face name, a folder, or keras_hub:PRESET.")
        if name.startswith(("/", "./", "../", "~")):
            if not (path := _beside_the_file(Path(name), info)).exists():
                raise ValueError(f"{str(path)!r} does not exist.")
            name = str(path)
        return prefix + name

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        arguments.check(args)
        return args

    @field_validator("env")
    @classmethod
    def _check_env(cls, env: dict[str, str]) -> dict[str, str]:
        Settings.from_environment(env)
        return env

    @field_validator("triton_config")
    @classmethod
    def _decode_triton_config(cls, path: object, info: ValidationInfo) -> Any:
        if not isinstance(path, str):
            raise ValueError("expected the path of a config.pbtxt.")
        extras.require("kserve")
        from kvcached.serve.kserve.model_config import read_config

        return read_config(_beside_the_file(Path(path), info))

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        floor, limit = parse_size(self.floor or 0), parse_setting("limit", self.limit)
        if limit and (floor.share > limit.share > 0 or floor.bytes > limit.bytes > 0):
            raise ValueError(f"the floor ({self.floor}) is above the limit ({self.limit}).")
        if len(set(self.devices)) < len(self.devices):
            raise ValueError("`devices` names a GPU twice.")
        if 0 < len(self.devices) < (count := arguments.gpu_count(self.args)):
            raise ValueError(f"`args` ask for {count} GPUs, but `devices` names fewer.")
        return self


class Config(_Section):
    listen: Annotated[Address, PlainValidator(_address)] = Address("127.0.0.1", 8000)
    grpc: Annotated[Address, PlainValidator(_address)] | None = None
    budget: Annotated[str, AfterValidator(_setting("budget"))] | None = None
    api_keys: Annotated[
        tuple[Annotated[str, AfterValidator(_key)], ...], BeforeValidator(_keys)
    ] = ()
    logs: FilePath | None = None
    max_body: Annotated[int, PlainValidator(_body_bytes)] = 32 * MiB
    max_queue: int = Field(default=256, ge=1)
    max_requests: int = Field(default=4096, ge=1)
    queue_timeout: Seconds = 300
    start_timeout: Seconds = 1800
    drain_timeout: Seconds = 60
    stop_timeout: Seconds = 10
    models: dict[Annotated[str, AfterValidator(_name)], ModelSpec]

    @field_validator("grpc")
    @classmethod
    def _check_grpc(cls, address: Address, info: ValidationInfo) -> Address:
        extras.require("kserve")
        if address.port and address == info.data.get("listen"):
            raise ValueError("this is the address of `listen` too. Choose another port.")
        return address


def load(path: Path, gpus: int = 0) -> Config:
    return validate(Document.read(path), path.absolute().parent, gpus)


def validate(document: Document, folder: Path, gpus: int = 0) -> Config:
    """Raises SettingError with every mistake, a line each. With no `gpus`, any `devices` pass."""
    try:
        config = Config.model_validate(document.data or {}, context={"folder": folder})
    except ValidationError as error:
        problems = [_problem(each) for each in error.errors()]
    else:
        problems = _beyond_the_machine(config, gpus) if gpus else []
    if problems:
        raise SettingError("\n".join(document.describe(*problem) for problem in problems))
    return config


def warnings(config: Config) -> list[str]:
    return [
        f"{name}: its Triton config says {spec.triton_config.name!r}, but clients use {name!r}."
        for name, spec in config.models.items()
        if spec.triton_config is not None and spec.triton_config.name not in ("", name)
    ]


def _beyond_the_machine(config: Config, gpus: int) -> list[tuple[Place, str]]:
    problems: list[tuple[Place, str]] = []
    for name, spec in config.models.items():
        if max(spec.devices, default=0) >= gpus:
            problems.append((("models", name, "devices"), f"the GPUs here are 0 to {gpus - 1}."))
    return problems


def _problem(error: Any) -> tuple[Place, str]:
    place = tuple(part for part in error["loc"] if part != "[key]")
    if error["type"] == "extra_forbidden":
        keys = list((Config if len(place) == 1 else ModelSpec).model_fields)
        close = difflib.get_close_matches(place[-1].lower(), keys, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(keys)}."
        return place, f"unknown key. {hint}"
    if error["type"] == "value_error":
        return place, str(error["ctx"]["error"])
    if error["type"] == "string_type" and error["input"] is None:
        return place, 'this has no value. Write "" for an empty one.'
    return place, _SHAPES.get(error["type"], f"{error['msg']}, not {error['input']!r}.")
