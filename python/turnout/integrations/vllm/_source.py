"""Where a weight comes from: a producer's tensors, or floats that Turnout encodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout import _core

Shape = tuple[int, ...]
# By suffix, as `Importer.tensors` gives them.
Declared = dict[str, dict[str, Any]]
# GPTQ's group of each column. Each merged matrix brings its own, which vLLM's loaders cannot keep.
ORDER = "g_idx"


@contextmanager
def naming(module: str) -> Iterator[None]:
    """Says which module an error of the library is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Turnout cannot load {module}: {error}") from error


def as_matrix(tensor: Tensor) -> Tensor:
    """ModelOpt's block scales are [rows, 1, columns, 1], but vLLM's loaders cut only matrices."""
    return tensor[:, 0, :, 0] if tensor.dim() == 4 and tensor.shape[1::2] == (1, 1) else tensor


def copy_order(name: str, place: Tensor, given: Tensor) -> None:
    if given.shape != place.shape or given.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"Turnout cannot load {name}: it is {given.dtype} {list(given.shape)}, but must be "
            f"{len(place)} integers"
        )
    place.copy_(given)


@dataclass(frozen=True)
class Source:
    importer: _core.Importer
    module: str
    dtype: torch.dtype
    encode: str | None = None  # The format for floats. None if the checkpoint has codes.
    module_class: str = "Linear"

    @property
    def is_online(self) -> bool:
        """Whether it is quantized while it loads."""
        return self.encode in _core.quantized_formats

    def _stored(self, shape: Shape) -> Declared:
        return self.importer.tensors(
            self.module, shape, dtype=self.dtype, module_class=self.module_class
        )

    def tensors(self, shape: Shape) -> Declared:
        declared = self._stored(shape)
        for tensor in declared.values():
            if len(tensor["shape"]) == 4:  # See `as_matrix`.
                tensor.update(shape=tensor["shape"][::2], output_dim=0, input_dim=1)
        return declared

    def layout(self, shape: Shape) -> _core.WeightLayout:
        """It depends on no value, so reloaded weights fit the same memory."""
        if self.encode is not None:
            return _core.WeightLayout(self.encode, shape)
        scheme = self.importer.scheme(self.module, module_class=self.module_class)
        assert scheme is not None
        if scheme["format"] in ("w4", "w8", "affine"):
            required = {s: t for s, t in self.tensors(shape[-2:]).items() if t["required"]}
            scheme["scale_dtype"] = next(t["dtype"] for s, t in required.items() if "scale" in s)
            scheme["reordered"] = ORDER in required
        return _core.WeightLayout(shape=shape, **scheme)

    def check_slice(self, shape: Shape, rows: Sequence[int], columns: Sequence[int]) -> None:
        """Refuses to cut a weight into these sizes inside a block of its tensors."""
        for suffix, tensor in self.tensors(shape).items():
            if columns and suffix == ORDER and tensor["required"]:
                raise ValueError(
                    "GPTQ's desc_act spreads each group over all the columns, so tensor "
                    "parallelism cannot cut them; use pipeline parallelism, or data parallelism "
                    "with --enable-expert-parallel"
                )
            for axis, sizes, block in zip(
                ("rows", "columns"), (rows, columns), tensor["block"], strict=True
            ):
                if tensor["required"] and block and (odd := [n for n in sizes if n % block]):
                    raise ValueError(
                        f"a part of {odd[0]} {axis} would split {suffix}'s blocks of {block}; "
                        "use fewer ranks, or --enable-expert-parallel for experts"
                    )

    def pack(
        self,
        layout: _core.WeightLayout,
        memory: Tensor,
        tensors: dict[str, Tensor],
        parts: Sequence[int],
        expert: int = 0,
        row: int = 0,
    ) -> None:
        """Writes matrices that were merged along N. Each keeps its own global scale."""
        if self.encode is None:
            shape = (sum(parts), layout.shape[-1])
            stored = self._stored(shape)
            named: dict[str, Any] = {
                suffix: tensor[:, None, :, None] if len(stored[suffix]["shape"]) == 4 else tensor
                for suffix, tensor in tensors.items()
            }
            codes = self.importer.codes(self.module, named, shape, parts=parts)
            del codes["format"]
            layout.pack(memory, **codes, expert=expert, row=row)
            return
        for part in tensors["weight"].split(list(parts)):  # type: ignore[no-untyped-call]
            layout.pack(memory, _core.quantize(part, self.encode), expert=expert, row=row)
            row += len(part)
