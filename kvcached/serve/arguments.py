"""What the launcher needs to know of a model's arguments to `vllm serve`."""

import math
import re
import shlex
from collections.abc import Sequence

_OURS = {
    "--host": "set `listen`",
    "--port": "set `listen`",
    "--uds": "set `listen`",
    "--grpc": "set `grpc`",
    "--api-key": "set `api_keys`",
    "--model": "set `model`",
    "--served-model-name": "the model's key is its name",
    "--config": "put its options in `args`",
    "--headless": "each engine needs its API server",
    "--data-parallel-multi-port-external-lb": "set `replicas`",
    "--ssl-keyfile": "put a TLS proxy before the gateway",
    "--ssl-certfile": "put a TLS proxy before the gateway",
}
_RANKS = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--data-parallel-size", "-dp"),
    ("--prefill-context-parallel-size", "-pcp"),
)


def split(value: object) -> object:
    """One line is split into words. In a list, `--flag value` may be one item."""
    if isinstance(value, str):
        if re.search(r'[\s=][{\[]\s*"', value) and "'" not in value:
            raise ValueError("on one line, put JSON in single quotes, or it would lose its own.")
        return shlex.split(value)
    if not isinstance(value, list):
        return value
    words: list[object] = []
    for item in value:
        if isinstance(item, str) and re.match(r"--?[A-Za-z][\w.-]*\s", item):
            flag, _, rest = " ".join(item.split(None, 1)).partition(" ")
            # Splitting would strip JSON of its quotes.
            words += [flag, rest] if rest.startswith(("{", "[")) else shlex.split(item)
        else:
            words.append(item)
    return words


def check(args: Sequence[str]) -> None:
    for flag in map(_flag, args):
        if flag in _OURS:
            raise ValueError(f"{flag} cannot be given here: {_OURS[flag]}.")
    gpu_count(args)


def gpu_count(args: Sequence[str]) -> int:
    sizes = {}
    for word, following in zip(args, [*args[1:], ""], strict=False):
        for flags in _RANKS:
            if _flag(word) in flags:
                text = word.partition("=")[2] or following
                if not text.isdecimal() or not int(text):
                    raise ValueError(f"{flags[0]} needs a whole number above 0, not {text!r}.")
                sizes[flags] = int(text)
    return math.prod(sizes.values())


def allows_sleep(args: Sequence[str]) -> bool:
    return "--no-enable-sleep-mode" not in map(_flag, args)


def _flag(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")
