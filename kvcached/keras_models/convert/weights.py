"""The tensors that traced graphs refer to, each kept once."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 1 << 30


def is_vector(tensor: Tensor) -> bool:
    return sum(size != 1 for size in tensor.shape) <= 1


@dataclass(frozen=True)
class Weight:
    """Views of Keras's variables, joined and reshaped only on saving, which bounds host memory."""

    parts: tuple[Tensor, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tensor(self) -> Tensor:
        return torch.cat([part.flatten() for part in self.parts]).view(self.shape)


class Weights:
    def __init__(self) -> None:
        self.by_name: dict[str, Weight] = {}
        self._names: dict[object, str] = {}

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.by_name.values())

    def add(self, parts: Sequence[Tensor], shape: Sequence[int]) -> str:
        """The name of the weight that `parts` make up, which is the same for the same parts."""
        weight = Weight(tuple(parts), tuple(shape))
        key = (weight.shape, weight.dtype, *map(_identity, parts))
        name = self._names.setdefault(key, f"w{len(self._names)}")
        self.by_name.setdefault(name, weight)
        return name

    def save(self, folder: Path) -> None:
        """Write safetensors shards and their index, as transformers does."""
        shards: dict[str, list[str]] = {}
        offset = 0
        for name, weight in self.by_name.items():
            shards.setdefault(f"model-{offset // SHARD_BYTES:05}.safetensors", []).append(name)
            offset += weight.nbytes
        for file, names in shards.items():
            save_file({name: self.by_name[name].tensor() for name in names}, folder / file)
        files = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": offset}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _identity(tensor: Tensor) -> object:
    # Vectors go by value, so that layers share their rotary frequencies and all that follows.
    if is_vector(tensor):
        return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return tensor.data_ptr(), tensor.shape, tensor.stride()
