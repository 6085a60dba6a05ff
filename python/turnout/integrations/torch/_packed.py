"""A module that runs on packed bytes, but is saved and loaded as public codes and scales."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.torch._loading import when_accepted
from turnout.integrations.torch._memory import as_tensor, lend, owner_of
from turnout.integrations.torch._state import State

Native = TypeVar("Native", _core.Weight, _core.MoE, _core.Experts)

# A buffer's attribute that names its layout. A module refuses a buffer with another layout.
_LABEL = "turnout_descriptor"

_IN_STATE = ContextVar("turnout_packed_state", default=True)


@contextmanager
def without_packed_state() -> Iterator[None]:
    """Within it, a `state_dict()` leaves out the packed weights, which are slow to unpack."""
    token = _IN_STATE.set(False)
    try:
        yield
    finally:
        _IN_STATE.reset(token)


class PackedModule(torch.nn.Module, Generic[Native]):
    """Holds packed weights as buffers, so PyTorch moves them and CUDA graphs do not copy them.

    Nothing else holds their memory or its address: each call reads the buffers again. `Native` is
    the Weight or layer that views them, and `_descriptor` describes their layout.
    """

    # As for `turnout.linear`. They may be changed, and are no part of the `state_dict()`.
    activation_bits: int = 16
    batch_invariant: bool = False

    _descriptor: str
    _settings: Any
    _packed_names: tuple[str, ...] = ()
    _STATE_NAMES: tuple[str, ...]  # The first words of the keys that `_to_state` gives.
    _over: Callable[[list[Any], str], Native]  # A view of buffers that have this descriptor.
    _for_call: Callable[[list[Any], str], Native]  # The same sooner, but its parts own nothing.

    def __init__(self, activation_bits: int = 16, batch_invariant: bool = False) -> None:
        torch.nn.Module.__init__(self)  # That of nn.Linear would allocate a weight.
        _core.check_numerics(f"turnout.torch.{type(self).__name__}", activation_bits)
        self.activation_bits, self.batch_invariant = activation_bits, batch_invariant

    def _numerics(self) -> dict[str, Any]:
        """The keywords for an operator."""
        return {"activation_bits": self.activation_bits, "batch_invariant": self.batch_invariant}

    def _settings_of(self, native: Native) -> Any:
        """The sizes and options, in plain types. They are needed even on the meta device."""
        raise NotImplementedError

    def _to_state(self, native: Native) -> State:
        raise NotImplementedError

    def _from_state(self, state: State, settings: Any) -> Native:
        """Removes from `state` what it uses."""
        raise NotImplementedError

    def _packed(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._packed_names]

    def _borrowed(self) -> Native:
        """A view that is valid for one call. It avoids `getattr`, which is slow on a module."""
        buffers = self._buffers
        try:
            packed: list[Any] = [buffers[name] for name in self._packed_names]
        except KeyError:  # It was made a parameter, or was parametrized.
            packed = self._packed()
        return self._for_call(packed, self._descriptor)

    def _owned(self) -> Native:
        """A view that keeps its memory alive, for a user."""
        self._borrowed()  # It raises if the buffers are offloaded.
        return self._over([owner_of(buffer) for buffer in self._packed()], self._descriptor)

    def _public_state(self) -> State:
        self._borrowed()
        # PyTorch makes the copy, so that it is ordered after the writes on its current stream.
        copies = [buffer.cpu() for buffer in self._packed()]
        return self._to_state(self._over(copies, self._descriptor))

    def _placed(self, native: Native, device: torch.device | None = None) -> Callable[[], None]:
        """Allocates the buffers, which can fail. Returns a function that installs them."""
        views, descriptor = _core.buffers_of(native)
        buffers = [lend(as_tensor(view)).to(device) for view in views]
        settings = self._settings_of(native)

        def install() -> None:
            for name in self._packed_names:
                delattr(self, name)
            self._descriptor, self._settings = descriptor, settings
            self._packed_names = tuple(f"_packed_{index}" for index in range(len(buffers)))
            for name, buffer in zip(self._packed_names, buffers, strict=True):
                vars(buffer)[_LABEL] = descriptor
                self.register_buffer(name, buffer, persistent=False)

        return install

    def _adopt(self, native: Native, device: torch.device | None = None) -> None:
        self._placed(native, device)()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = fn(self._packed()[0].new_empty(0))
        if probe.dtype != torch.uint8 or probe.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(
                f"turnout.torch.{type(self).__name__}: its packed weights cannot become "
                f"{probe.dtype} on {probe.device}; they are bytes on the CPU or a CUDA device"
            )
        labels = [getattr(buffer, _LABEL, self._descriptor) for buffer in self._packed()]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for buffer, label in zip(self._packed(), labels, strict=True):
            vars(buffer)[_LABEL] = label
        return self

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        if _IN_STATE.get():
            destination.update({prefix + key: one for key, one in self._public_state().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        faults, known_errors = (missing_keys, unexpected_keys, error_msgs), len(error_msgs)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *faults)
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        packed_keys = [key for key in own if key.partition(".")[0] in self._STATE_NAMES]
        native, device = None, self._packed()[0].device
        try:
            if packed_keys:
                device = self._device_for(own, packed_keys, local_metadata)
            native = self._from_state(own, self._settings)
        except KeyError as error:
            missing_keys.append(prefix + error.args[0])
            if "weight" in packed_keys:
                error_msgs.append(f"{prefix}weight is a plain tensor, but its module is packed")
            elif packed_keys:
                error_msgs.append(
                    f"{missing_keys[-1]} is missing; a packed module loads only whole"
                )
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
        rest = {prefix + key: tensor for key, tensor in own.items()}
        self._dummy()._load_unpacked(rest, prefix, local_metadata, strict, *faults)

        def change() -> None:
            install = None if native is None else self._placed(native, device)
            self._load_unpacked(rest, prefix, local_metadata, strict, [], [], error_msgs)
            if install is not None:
                install()

        if len(error_msgs) == known_errors:
            when_accepted(change, error_msgs)

    def _device_for(self, state: State, packed_keys: list[str], metadata: Any) -> torch.device:
        """The device for the state's weights. Raises if they have no values."""
        for key in packed_keys:
            if not isinstance(state[key], Tensor):
                raise TypeError(f"the state's {key} is a {type(state[key]).__name__}, not a tensor")
            if state[key].is_meta:
                raise ValueError(f"the state's {key} is on the meta device, so it has no values")
        if not self._packed()[0].is_meta:
            return self._packed()[0].device
        if not metadata.get("assign_to_params_buffers"):
            raise ValueError("it is on the meta device; pass assign=True, or call to_empty first")
        # A bias is assigned where it is, and the weight must be beside it.
        bias = state.get("bias")
        return (bias if isinstance(bias, Tensor) else state[packed_keys[0]]).device

    def _load_unpacked(self, *arguments: Any) -> None:
        """PyTorch's own loading, of a bias for example, without the pre-hooks, which have run."""
        hooks, self._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks, {}
        try:
            super()._load_from_state_dict(*arguments)
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _dummy(self) -> "PackedModule[Native]":
        """A copy with uninitialized unpacked tensors, for a dry run of a load."""
        twin = object.__new__(type(self))
        vars(twin).update(
            vars(self),
            _parameters={k: _blank(v) for k, v in self._parameters.items()},
            _buffers={k: _blank(v) for k, v in self._unpacked(self._buffers).items()},
            _non_persistent_buffers_set=set(self._non_persistent_buffers_set),
        )
        return twin

    def _unpacked(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
        return {k: v for k, v in tensors.items() if k not in self._packed_names}

    def __getstate__(self) -> dict[str, Any]:
        """Holds public codes and scales, since the packed layout may change between releases."""
        fields = {k: v for k, v in vars(self).items() if k not in _DERIVED_FIELDS}
        for kind in ("_buffers", "_parameters"):
            fields[kind] = self._unpacked(fields[kind])
        fields["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - {
            *self._packed_names
        }
        # An empty tensor follows `torch.load`'s `map_location`.
        place = self._packed()[0].new_empty(0)
        return {"fields": fields, "public": (self._public_state(), self._settings, place)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state["fields"])  # type: ignore[no-untyped-call]
        tensors, settings, place = state["public"]
        self._adopt(self._from_state(dict(tensors), settings), place.device)


_DERIVED_FIELDS = ("_descriptor", "_settings", "_packed_names", "_compiled_call_impl")


def _blank(tensor: Tensor | None) -> Tensor | None:
    """An uninitialized tensor that refuses the same writes as `tensor`."""
    if tensor is None:
        return None
    with torch.inference_mode(tensor.is_inference()):
        blank = torch.empty_like(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
