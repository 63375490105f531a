"""Whether the optional packages are there, and the command that installs them."""

import json
import shlex
from importlib.metadata import distribution
from importlib.util import find_spec

from kvcached.errors import SettingError

_MODULES = {
    "vllm": "vllm",
    "serve": "aiohttp msgspec prometheus_client pydantic python_multipart uvloop yaml",
    "kserve": "grpc tritonclient",
    "keras": "keras keras_hub transformers",
    "cupy": "cupy",
    "ray": "ray",
}


def missing(extra: str) -> list[str]:
    """Imports nothing."""
    return [module for module in _MODULES[extra].split() if not find_spec(module)]


def require(extra: str) -> None:
    if modules := missing(extra):
        raise SettingError(f"This needs {', '.join(modules)}. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Names where this copy came from, since the bare name on PyPI is another project's."""
    installed = distribution("kvcached")
    pip = "uv pip" if (installed.read_text("INSTALLER") or "").strip() == "uv" else "pip"
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not (url := origin.get("url")):
        return f"{pip} install '.[{extra}]' in kvcached's checkout"
    if vcs := origin.get("vcs_info"):
        # pip 23 takes a URL with no host for a path.
        url = f"{vcs['vcs']}+{url.replace(':///', '://localhost/')}@{vcs['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        return f"{pip} install -e {shlex.quote(f'{url}[{extra}]')}"
    return f"{pip} install {shlex.quote(f'kvcached[{extra}] @ {url}')}"
