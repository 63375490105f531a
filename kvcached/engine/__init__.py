"""The vLLM plugin."""

from kvcached.switches import switch


def register() -> None:
    """The `vllm.general_plugins` entry point.

    vLLM swallows errors from importing this module but not from calling this, so all else waits.
    """
    if switch("ENABLE_KVCACHED"):
        from kvcached.engine.seams import check_vllm

        check_vllm()

        from kvcached.engine.plugin import install

        install()
