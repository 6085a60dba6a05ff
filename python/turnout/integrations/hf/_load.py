"""One model's loading, in the steps at which transformers calls its quantizer."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.progress import Progress

from turnout import _core
from turnout.integrations.hf._attention import join_projections
from turnout.integrations.hf._blocks import refuse_router_logits
from turnout.integrations.hf._experts import Experts
from turnout.integrations.hf._formats import Formats
from turnout.integrations.hf._placement import devices_for, packed_bytes, run_in_place
from turnout.integrations.hf._plan import ModulePlan
from turnout.integrations.hf._ranks import Lockstep
from turnout.integrations.hf._replacements import Block, Loading, Stack, Tied, check_shape
from turnout.integrations.torch._memory import as_tensor

# A module's attribute: how many of the original's parameters it holds packed.
PACKED_COUNT = "packed_parameters"
# A placeholder's buffer on the meta device, by which `device_map="auto"` sees its size.
_ROOM = "room"


@dataclass(frozen=True)
class Request:
    """What to load. Only `turnout.hf.from_pretrained` gives more than the checkpoint."""

    checkpoint: _core.Checkpoint
    device: str | None = None
    ranks: Lockstep | None = None
    # It is called once transformers has put the process's state back.
    before_packing: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class _LazyTensor:
    """A tensor that is read when transformers indexes it, so the host holds few at a time."""

    checkpoint: _core.Checkpoint
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return as_tensor(self.checkpoint.tensor(self.name))[index]


class Load:
    def __init__(self, request: Request, formats: Formats, model: Any, cpu_experts: bool) -> None:
        """Puts placeholders where Turnout's modules will be, in a model on the meta device."""
        self._request, self._model = request, model
        self._plan = plan = ModulePlan(request.checkpoint, formats, model)
        if plan.keeps_blocks and request.ranks is not None:
            raise ValueError(
                f"comm is given, but a {model.config.model_type} model keeps transformers' own MoE "
                "blocks, which run on one rank"
            )
        self._on_host = _experts_of(plan, model) if cpu_experts else set()
        for name, replacement in plan.modules.items():
            size = 0 if name in self._on_host else packed_bytes(replacement)
            room = torch.empty(size, dtype=torch.uint8, device="meta")
            model.set_submodule(name, placeholder := replacement.placeholder())
            placeholder.register_buffer(_ROOM, room, persistent=False)
        _untie(model, plan.untied)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._devices: dict[str, torch.device] = {}
        self._settings: Any = None
        self._report: Any = None

    def read_plain(self, read: Callable[[dict[str, Any]], Any], settings: Any) -> Any:
        """Has transformers `read` the other tensors. `settings` is its LoadStateDictConfig."""
        plan, self._settings = self._plan, settings
        self._devices = devices_for(plan.modules, settings.device_map, settings.dtype)
        self._devices |= dict.fromkeys(self._on_host, torch.device("cpu"))
        for name in plan.modules:
            delattr(self._model.get_submodule(name), _ROOM)
        checkpoint = self._request.checkpoint
        result = read({key: _LazyTensor(checkpoint, name) for key, name in plan.plain.items()})
        self._report = result[0]
        if not settings.ignore_mismatched_sizes:
            # transformers' own error would not name the tensor.
            for name, stored, wanted in sorted(self._report.mismatched_keys):
                check_shape(name, stored, wanted)
            for name, tensor in self._model.state_dict().items():
                check_shape(name, tensor.shape, self._shapes[name])
        return result

    def finish(self) -> None:
        model, request = self._model, self._request
        self._require_all_applied()
        request.before_packing()
        if request.device is not None:
            model.to(request.device)
        self._pack()
        join_projections(model)
        for part in _models_in(model).values():
            part.hf_quantizer = model.hf_quantizer  # It marks the part for `save_pretrained`.
        if self._plan.routes:
            self._keep_no_router_logits()
        if request.ranks is not None:
            request.ranks.attach(model)
        model.eval().requires_grad_(False)

    def _require_all_applied(self) -> None:
        """transformers would only warn, and fill what is missing with random numbers."""
        model, kind = self._model, type(self._model).__name__
        missing = self._report.missing_keys
        if model.get_output_embeddings() is None and model.base_model is not model:
            # A new head, such as a classifier's, is there to be trained.
            missing = {key for key in missing if key.startswith(f"{model.base_model_prefix}.")}
        for names, cause in (
            (missing, f"is missing, though {kind} needs it"),
            (self._report.unexpected_keys, f"may change the result, but {kind} does not apply it"),
        ):
            if names:
                others = f"; so it is with {len(names) - 1} more" if len(names) > 1 else ""
                raise _core.CheckpointError(f"the tensor {min(names)!r} {cause}{others}")

    def _pack(self) -> None:
        """One at a time, through the CPU, so that no device holds more than it will in the end."""
        model, modules, request = self._model, self._plan.modules, self._request
        loading = Loading(request.checkpoint, model, self._settings.dtype, request.ranks)
        is_spread = len(set((self._settings.device_map or {}).values())) > 1
        order = sorted(modules, key=lambda n: (isinstance(modules[n], Tied), _layer_order(n)))
        for name in _with_progress(order):
            replacement, device = modules[name], self._devices[name]
            module = replacement.load(loading, model.get_submodule(name)).to(device)
            if not isinstance(replacement, Tied):
                vars(module)[PACKED_COUNT] = _count(replacement.original) - _count(module)
            if is_spread or name in self._on_host:
                run_in_place(module, device)
            # A model that is built around this one would try to initialize the weight.
            vars(module)["_is_hf_initialized"] = True
            model.set_submodule(name, module)

    def _keep_no_router_logits(self) -> None:
        model, stored = self._model, self._request.checkpoint.config
        # A config may have kept this from training.
        if (stored.get("text_config") or stored).get("output_router_logits"):
            model.config.get_text_config(decoder=True).output_router_logits = False
        for part in {model, model.base_model}:
            part.register_forward_pre_hook(refuse_router_logits, with_kwargs=True)


def _experts_of(plan: ModulePlan, model: Any) -> set[str]:
    names = {name for name, one in plan.modules.items() if isinstance(one, Block | Experts | Stack)}
    if not names:
        kind = model.config.model_type
        raise ValueError(f"cpu_experts is True, but Turnout runs no experts of this {kind} model")
    return names


def _models_in(model: Any) -> dict[str, Any]:
    """The model and those inside it, by the prefix of their names."""
    return {
        f"{name}." if name else "": part
        for name, part in model.named_modules()
        if isinstance(part, transformers.PreTrainedModel)
    }


def _untie(model: Any, targets: set[str]) -> None:
    """Takes them out of what transformers ties, at load and in any later `tie_weights()`."""
    for prefix, part in _models_in(model).items():
        own = {target.removeprefix(prefix) for target in targets if target.startswith(prefix)}
        for target in own:
            part.all_tied_weights_keys.pop(target, None)
        if own and part._tied_weights_keys:
            part._tied_weights_keys = {
                pattern: source
                for pattern, source in part._tied_weights_keys.items()
                if not any(re.match(pattern, target) for target in own)
            }


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _layer_order(name: str) -> list[str]:
    """The order in which shards are written, so that a disk reads each once."""
    return [word.zfill(8) for word in name.split(".")]


def _with_progress(names: list[str]) -> Iterator[str]:
    console = Console(stderr=True)
    # Bars on several threads would leave each other's redirections in place.
    with Progress(
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        yield from bar.track(names, description="loading")
