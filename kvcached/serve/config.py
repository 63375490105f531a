"""The file that `kvctl serve` reads."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kvcached import extras
from kvcached.errors import SettingError
from kvcached.serve import arguments, values
from kvcached.serve.document import Document, Place
from kvcached.serve.values import Address
from kvcached.settings import Settings, parse_setting
from kvcached.sizes import MiB, parse_size

_SHAPES = {
    "missing": "this key is required.",
    "string_type": "expected one value. Put text with {, [ or a colon in quotes.",
    "tuple_type": "expected a list.",
    "dict_type": "expected `key: value` lines.",
    "model_type": "expected `key: value` lines.",
}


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
    model: values.Text
    floor: values.Floor | None = None
    limit: values.Limit | None = None
    weight: values.Weight | None = None
    devices: values.Devices = ()
    replicas: int = Field(default=1, ge=1, le=64)
    env: dict[values.Variable, values.Text] = Field(default_factory=dict)
    sleep_after: values.Seconds | None = None
    args: Annotated[tuple[values.Text, ...], BeforeValidator(arguments.split)] = ()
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
        if prefix:
            extras.require("keras")
        if name.startswith(("/", "./", "../", "~")):
            if not (path := values.beside_the_file(Path(name), info)).exists():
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

        return read_config(values.beside_the_file(Path(path), info))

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
    listen: values.Listener = Address("127.0.0.1", 8000)
    grpc: values.Listener | None = None
    budget: values.Budget | None = None
    api_keys: values.Keys = ()
    logs: values.FilePath | None = None
    max_body: values.BodySize = 32 * MiB
    max_queue: int = Field(default=256, ge=1)
    max_requests: int = Field(default=4096, ge=1)
    queue_timeout: values.Seconds = 300
    start_timeout: values.Seconds = 1800
    drain_timeout: values.Seconds = 60
    stop_timeout: values.Seconds = 10
    models: dict[values.Name, ModelSpec]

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
