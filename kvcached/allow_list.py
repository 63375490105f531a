"""Keeps `VLLM_PLUGINS` from silently turning off what our own switches turn on.

vLLM skips every plugin that the variable does not name, so none of ours could object. This runs
from torch's `torch.backends` entry point, which is loaded before vLLM reads the list.
"""

import os

from kvcached.switches import switch

_PLUGINS = {"ENABLE_KVCACHED": "kvcached", "KVCACHED_CPU": "kvcached_cpu"}


def complete() -> None:
    if (allowed := os.environ.get("VLLM_PLUGINS")) is None:
        return
    names = allowed.split(",")
    for variable, plugin in _PLUGINS.items():
        try:
            wanted = switch(variable)
        except ValueError:
            wanted = True  # The plugin reports the bad value; `import torch` must not fail.
        if wanted and plugin not in names:
            names.append(plugin)
    os.environ["VLLM_PLUGINS"] = ",".join(names)
