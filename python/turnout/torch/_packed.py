"""A module that runs on packed bytes, but is saved and loaded as public codes and scales."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from turnout import _core

Native = TypeVar("Native", _core.Weight, _core.MoE)
State = dict[str, Tensor]


def as_tensor(view: _core.StridedView) -> Tensor:
    tensor: Tensor = torch.from_dlpack(view)  # type: ignore[attr-defined]
    return tensor


# W4 with zero points. Were they optional, a state that lost them would load, with wrong values.
_ASYMMETRIC = "w4z"
_PARTS = {
    "nvfp4": ("codes", "scales", "global_scale"),
    _ASYMMETRIC: ("codes", "scales", "zero_points"),
    "bf16": ("codes",),
    "fp16": ("codes",),
}


def weight_state(name: str, weight: _core.Weight) -> State:
    """Each key names the format, so that one format's codes cannot be taken for another's."""
    codes = weight.to_codes()
    format = _ASYMMETRIC if "zero_points" in codes else weight.format
    return {f"{name}.{format}.{key}": as_tensor(view) for key, view in codes.items()}


def take_weight(name: str, state: State) -> _core.Weight:
    """Removes a weight's entries from `state`. A KeyError names one that is missing."""
    stems = [key.removesuffix(".codes") for key in state if key.endswith(".codes")]
    stem = next((stem for stem in stems if stem.rpartition(".")[0] == name), f"{name}.*")
    format = stem.rpartition(".")[2]
    keys = _PARTS.get(format, ("codes", "scales"))
    parts = {key: state.pop(f"{stem}.{key}").cpu() for key in keys}
    return _core.Weight.from_codes("w4" if format == _ASYMMETRIC else format, **parts)


class PackedModule(torch.nn.Module, Generic[Native]):
    """The bytes are buffers, so PyTorch moves them, and its CUDA graphs do not copy them."""

    _native: Native
    _recipe: str
    _packed_names: tuple[str, ...] = ()

    def _over_buffers(self) -> Native:
        raise NotImplementedError

    def _to_state(self) -> State:
        raise NotImplementedError

    def _from_state(self, state: State, settings: Any) -> Native:
        """Removes from `state` what it uses."""
        raise NotImplementedError

    def _settings(self) -> Any:
        """What `_from_state` needs beside tensors, in plain types."""
        raise NotImplementedError

    def _packed(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._packed_names]

    def _adopt(self, native: Native, device: torch.device | str | None = None) -> None:
        views, recipe = _core.buffers_of(native)
        buffers = [as_tensor(view).to(device) for view in views]
        for name in self._packed_names:
            delattr(self, name)
        self._recipe = recipe
        self._packed_names = tuple(f"_packed_{index}" for index in range(len(buffers)))
        for name, buffer in zip(self._packed_names, buffers, strict=True):
            self.register_buffer(name, buffer, persistent=False)
        self._rebind()

    def _rebind(self) -> None:
        device = self._packed()[0].device
        # Packed memory is read from any stream, so a copy of it must have finished.
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        self._native = self._over_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = fn(self._packed()[0].new_empty(0))
        if probe.dtype != torch.uint8 or probe.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"turnout.torch.{type(self).__name__}: its packed weights cannot become "
                f"{probe.dtype} on {probe.device}; they are bytes on the CPU or a CUDA device"
            )
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._rebind()
        return self

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._to_state().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        is_partial = any(key not in self._parameters for key in own)
        try:
            self._adopt(self._from_state(own, self._settings()), self._packed()[0].device)
        except KeyError as error:
            missing_keys.append(prefix + error.args[0])
            if is_partial:
                error_msgs.append(
                    f"{missing_keys[-1]} is missing; a packed module loads only whole"
                )
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
        rest = {prefix + key: tensor for key, tensor in own.items()}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle outlives the packed layout, so it too holds the public form."""
        fields = {k: v for k, v in vars(self).items() if k not in _DERIVED_FIELDS}
        fields["_buffers"] = {k: v for k, v in self._buffers.items() if k not in self._packed_names}
        fields["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - {
            *self._packed_names
        }
        # An empty tensor follows `torch.load`'s `map_location`.
        place = self._packed()[0].new_empty(0)
        return {"fields": fields, "public": (self._to_state(), self._settings(), place)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state["fields"])  # type: ignore[no-untyped-call]
        tensors, settings, place = state["public"]
        self._adopt(self._from_state(dict(tensors), settings), place.device)


_DERIVED_FIELDS = ("_native", "_recipe", "_packed_names", "_compiled_call_impl")
