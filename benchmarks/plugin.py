"""A real forward pass on the CPU through `vllm.LLM`, with the plugin and without."""

from benchmarks.rig.offline import native, take_turns
from benchmarks.rig.report import OURS


def run(options):
    contenders = {"stock": native(options), OURS: native(options, ENABLE_KVCACHED="1")}
    for figure, _ in take_turns(contenders, options):
        yield figure.compare("÷ stock", OURS, "stock")
