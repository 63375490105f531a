"""On/off environment variables. Entry points read these in every vLLM process, so keep it light."""

import os
from collections.abc import Mapping

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off", "")


def switch(name: str, environ: Mapping[str, str] = os.environ) -> bool:
    """Read the variable `name` as a switch, off when unset."""
    value = environ.get(name, "")
    word = value.strip().lower()
    if word not in _ON + _OFF:
        raise ValueError(
            f"{name}={value!r} is not valid: use 1, true, yes or on, or 0, false, no or off."
        )
    return word in _ON
