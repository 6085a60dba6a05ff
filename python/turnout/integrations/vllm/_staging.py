"""The parameters that vLLM loads a checkpoint into, and the packed bytes that replace them."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from turnout.integrations.vllm._source import ORDER, Declared

_ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def check_dtype(name: str, wanted: torch.dtype, given: Tensor) -> None:
    """A copy would convert codes to floats, or floats to codes, without a word."""

    def is_value(dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and (dtype.itemsize > 1 or dtype == torch.float8_e8m0fnu)

    if given.dtype != wanted and not (is_value(wanted) and is_value(given.dtype)):
        raise ValueError(
            f"Turnout cannot load {name}: it is {given.dtype}, but by the checkpoint's "
            f"quantization_config it must be {wanted}"
        )


def check_shape(name: str, wanted: Sequence[int], found: Sequence[int]) -> None:
    """vLLM's loaders would take the start of a larger tensor, or leave a gap after a smaller."""
    if [n for n in found if n != 1] != [n for n in wanted if n != 1]:
        raise ValueError(
            f"Turnout cannot load {name}: it has shape {list(found)}, but by the checkpoint's "
            f"quantization_config it must be {list(wanted)}"
        )


class Arrivals:
    """Which pieces of a layer's tensors have been loaded since it was last packed."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._pieces: dict[str, set[Hashable]] = {}

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def check(self, name: str, param: Tensor, given: Tensor) -> None:
        self.check_open(name, param)
        check_dtype(f"{self._module}.{name}", param.dtype, given)

    def check_open(self, name: str, param: Tensor) -> None:
        if param.numel() == 0:
            raise ValueError(
                f"Turnout has already packed {self._module}, so {name} cannot be written; "
                "update weights through vLLM's reload_weights"
            )

    def add(self, name: str, param: Tensor, pieces: Iterable[Hashable]) -> None:
        if not param.is_meta:  # vLLM rehearses a load on the meta device, to count its elements.
            self._pieces.setdefault(name, set()).update(pieces)

    def finish(self, expected: Mapping[str, int]) -> None:
        """vLLM does not look for missing tensors in a quantized model."""
        pieces, self._pieces = self._pieces, {}
        for name, count in expected.items():
            if (found := len(pieces.get(name, ()))) < count:
                raise ValueError(f"the checkpoint has {found} of the {count} tensors for {name}")


class Staging:
    """One weight's memory, which holds first the checkpoint's tensors and then the packed bytes.

    With separate blocks, PyTorch's allocator would keep both: the second is a little too large to
    reuse the first. Floats that are quantized while they load wait on the meta device instead.
    """

    def __init__(self, prefix: str, nbytes: int, declared: Declared, on_meta: bool) -> None:
        self._prefix = prefix
        self._declared = declared
        self._on_meta = on_meta
        self._spans: dict[str, slice] = {}
        end = 0
        for suffix, tensor in declared.items():
            if tensor["required"] and not on_meta:
                size = math.prod(tensor["shape"]) * getattr(torch, tensor["dtype"]).itemsize
                self._spans[suffix] = slice(end, end + size)
                end += aligned(size)
        self._memory = torch.empty(max(end, nbytes), dtype=torch.uint8)
        self.packed = Parameter(self._memory[:nbytes], requires_grad=False)

    def name_of(self, suffix: str) -> str:
        """vLLM renames gpt-oss's tensors."""
        return self._prefix + {"_blocks": "weight", "_scales": "weight_scale"}.get(suffix, suffix)

    @property
    def required(self) -> Declared:
        return {suffix: tensor for suffix, tensor in self._declared.items() if tensor["required"]}

    def register(
        self, layer: Module, parameter: Callable[[str, dict[str, Any], Tensor], Parameter]
    ) -> None:
        """`parameter` takes a name, a declaration and the memory, and adds vLLM's loader."""
        for suffix, tensor in self._declared.items():
            name, dtype = self.name_of(suffix), getattr(torch, tensor["dtype"])
            if not tensor["required"]:
                # It is empty, since a reload waits for as many elements as a layer has.
                drop = _drop_order if suffix == ORDER else _drop
                param = _placeholder(self._memory.device, torch.uint8, drop)
            elif self._on_meta:
                data = torch.empty(tensor["shape"], dtype=dtype, device="meta")
                param = parameter(name, tensor, data)
            else:
                data = self._memory[self._spans[suffix]].view(dtype).view(tensor["shape"])
                param = parameter(name, tensor, data)
            layer.register_parameter(name, param)

    def tensors(self, layer: Module) -> dict[str, Tensor]:
        return {suffix: getattr(layer, self.name_of(suffix)).data for suffix in self.required}

    def is_packed(self, layer: Module) -> bool:
        return hasattr(layer, f"{self._prefix}packed")

    @contextmanager
    def packing(self, layer: Module, shown: torch.dtype = torch.uint8) -> Iterator[Tensor]:
        """Gives zeros to pack into. Those then go to the address that CUDA graphs hold.

        Empty parameters of type `shown` remain. MLA casts its input to any that is not uint8.
        """
        if self._on_meta:  # The floats are elsewhere, so nothing is in the way.
            yield self.packed.data.zero_()
        else:
            scratch = torch.zeros_like(self.packed.data)
            yield scratch
            self.packed.data.copy_(scratch)
        layer.register_parameter(f"{self._prefix}packed", self.packed)
        # The names stay: other ranks' experts may still arrive, and MLA reads `weight`'s device.
        for name in map(self.name_of, self.required):
            loader = getattr(layer, name).weight_loader
            layer.register_parameter(name, _placeholder(self._memory.device, shown, loader))


def _placeholder(device: torch.device, dtype: torch.dtype, loader: Callable[..., Any]) -> Parameter:
    param = Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
    vars(param)["weight_loader"] = loader
    return param


def _drop(param: Tensor, *_: object, **__: object) -> bool:
    return True


def _drop_order(param: Tensor, loaded_weight: Tensor, *_: object, **__: object) -> bool:
    if (loaded_weight.diff() < 0).any():
        raise ValueError(
            "Turnout cannot load a g_idx that reorders columns, since the checkpoint's "
            "quantization_config has no desc_act without static_groups"
        )
    return True
