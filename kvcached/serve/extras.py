"""Whether the optional packages are there, found out without importing them."""

from importlib.util import find_spec

from kvcached.errors import SettingError

_MODULES = {
    "serve": "aiohttp msgspec prometheus_client pydantic python_multipart uvloop yaml",
    "kserve": "grpc tritonclient",
    "vllm": "vllm",
}


def missing(extra: str) -> list[str]:
    return [module for module in _MODULES[extra].split() if not find_spec(module)]


def require(extra: str) -> None:
    if modules := missing(extra):
        raise SettingError(
            f"This needs {', '.join(modules)}: in the checkout, run pip install '.[{extra}]'."
        )
