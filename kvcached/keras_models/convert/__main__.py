"""The converter's process. Its arguments are the preset, the dtype and the folder to fill."""

import sys
from pathlib import Path

from kvcached.keras_models.cache import ERROR_FILE


def main(preset: str, dtype: str, folder: Path) -> None:
    # KerasHub imports vLLM if it can, for its TPU support, which takes longer than converting.
    sys.modules["vllm"] = None  # type: ignore[assignment]
    try:
        from kvcached.keras_models.convert.folder import convert

        convert(preset, dtype, folder)
    except Exception as error:
        (folder / ERROR_FILE).write_text(str(error) or repr(error))
        raise


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
