"""Decides which of a model's modules become Turnout's, and which tensors transformers loads."""

import re
from typing import Any

import torch

from turnout import _core
from turnout.integrations.hf._config import stored_text_config
from turnout.integrations.hf._embeddings import proven_scale
from turnout.integrations.hf._experts import Experts, find_experts, routed_experts
from turnout.integrations.hf._experts_form import refuse
from turnout.integrations.hf._formats import Format, Formats
from turnout.integrations.hf._grouped import is_grouped, proven_transposed
from turnout.integrations.hf._names import Names
from turnout.integrations.hf._replacements import Block, Projection, Replacement, Stack, Table, Tied
from turnout.integrations.hf._weight_uses import DESCRIPTIVE, weight_uses

# Turnout's blocks read these from config.json, and not from the model's config.
_BLOCK_KEYS = (
    *("num_experts_per_tok", "norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor"),
    *("hidden_act", "mlp_hidden_act", "swiglu_limit", "swiglu_alpha"),
    *("num_experts", "num_local_experts", "n_routed_experts", "n_shared_experts"),
    *("intermediate_size", "moe_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
)


class ModulePlan:
    """`modules` has the replacements by name. `plain` has the tensors that transformers loads."""

    def __init__(self, checkpoint: _core.Checkpoint, formats: Formats, model: Any) -> None:
        self._checkpoint, self._formats, self._model = checkpoint, formats, model
        formats.fit_to(checkpoint)
        self._built: dict[str, Any] = dict(model.named_modules())
        self._names = Names(checkpoint, model)
        by_format = {one: _core.model_contents(checkpoint, *one[:2]) for one in formats.formats}
        self._quantizable = {one: set(found["quantizable"]) for one, found in by_format.items()}
        # Whatever the format, they differ only in what can be quantized.
        self._contents, *_ = by_format.values() or [_core.model_contents(checkpoint, None, None)]
        self._quantized: dict[str, int] = self._contents["quantized_bytes"]
        self._has_other_experts = not self._contents["blocks"] and bool(routed_experts(self._built))
        self._asked_of_quantized: dict[str, Format] = {}
        self.modules: dict[str, Replacement] = {}
        self.untied: set[str] = set()  # The parameters that no longer share another's memory.

        if self._contents["blocks"]:
            self._add_blocks()
        else:
            self._add_experts()
        self._add_matrices()
        self._follow_ties()
        self._check_request()
        ours = self._tensors()
        # From the names that transformers gets to the checkpoint's.
        self.plain = {
            key: stored
            for stored in self._contents["plain"]
            if stored not in ours and (key := self._names.key(stored)) and self._is_wanted(stored)
        }

    def _tensors(self) -> set[str]:
        return {name for one in self.modules.values() for name in one.tensors()}

    def _is_wanted(self, stored: str) -> bool:
        """A model may be built without the checkpoint's head."""
        return "lm_head" not in stored or self._model.get_output_embeddings() is not None

    def _add(self, name: str, replacement: Replacement, format: Format | None) -> None:
        self.modules[name] = replacement
        if format is not None and replacement.quantized:
            self._asked_of_quantized[name] = format
        elif format is not None:
            replacement.options = format._asdict()

    def _add_blocks(self) -> None:
        experts = routed_experts(self._built)
        # transformers renames some families' blocks, but each holds its `experts`.
        pattern = re.compile(rf"\blayers\.(\d+)\.({'|'.join(_core.block_names())})\.experts$")
        by_layer = {int(found[1]): name for name in experts if (found := pattern.search(name))}
        for layer in self._contents["blocks"]:
            if layer not in by_layer:
                raise _core.CheckpointError(
                    f"config.json makes layer {layer} an MoE layer, but transformers builds none"
                )
            name = by_layer[layer].removesuffix(".experts")
            if not type(original := self._built[name]).__module__.startswith("transformers."):
                refuse(name, original, "its code is the model's own; leave out trust_remote_code")
            block = Block(
                original=original,
                quantized=layer not in self._contents["quantizable_blocks"],
                stored_bytes=self._contents["block_bytes"][layer],
                layer=layer,
            )
            self._add(name, block, self._formats.choose(by_layer[layer]))
            del experts[by_layer[layer]]
        for name in experts:
            raise _core.CheckpointError(
                f"config.json makes no MoE layer of '{name}', but transformers builds one"
            )
        self._require_stored_config()

    def _require_stored_config(self) -> None:
        config = self._model.config.get_text_config(decoder=True)
        stored = stored_text_config(self._checkpoint, type(config))
        for key in _BLOCK_KEYS:
            own = getattr(stored, key, None)
            if (given := getattr(config, key, own)) != own:
                raise ValueError(
                    f"{key} is {given!r}, but Turnout's MoE blocks follow config.json, by which "
                    f"it is {own!r}"
                )

    def _add_experts(self) -> None:
        def is_whole(module: Any) -> bool:
            """Otherwise its parts are replaced one by one."""
            parts = module.modules()
            return not any(isinstance(one, torch.nn.Linear) or is_grouped(one) for one in parts)

        whole = {name: one for name, one in routed_experts(self._built).items() if is_whole(one)}
        stored = [*self._contents["plain"], *self._quantized]
        for name, experts in find_experts(self._checkpoint, self._names, whole, stored).items():
            self._add(name, experts, self._formats.choose(name))

    def _add_matrices(self) -> None:
        ours = self._tensors()
        plain = [name for name in self._contents["plain"] if name.endswith(".weight")]
        for listed in (*self._quantized, *plain):
            stored = listed.removesuffix(".weight")
            if stored in ours or (name := self._names.module(stored)) is None:
                continue
            if name in self._built and not self._names.conversion(f"{stored}.weight")[0]:
                self._add_matrix(name, stored, self._quantized.get(listed))
            if listed in self._quantized and self._is_wanted(stored) and name not in self.modules:
                raise _core.CheckpointError(
                    f"{stored!r} is quantized, but is no plain linear layer or embedding of "
                    f"{type(self._model).__name__}, and only those can stay packed"
                )

    def _add_matrix(self, name: str, stored: str, quantized_bytes: int | None) -> None:
        original, quantized = self._built[name], quantized_bytes is not None
        uses = weight_uses(self._built, name)
        common: dict[str, Any] = {
            "original": original,
            "quantized": quantized,
            "stored_bytes": quantized_bytes or 0,
            "stored": stored,
            "described": bool(uses) and uses <= DESCRIPTIVE,
        }
        if isinstance(original, torch.nn.Embedding):
            if (format := self._formats.choose(name, by_name_only=True)) or quantized:
                self._add_table(name, common, format)
        elif type(original) is torch.nn.Linear:
            is_head = original is self._model.get_output_embeddings()
            if quantized or is_head:
                format = self._formats.choose(name, by_name_only=is_head)
            else:
                format = self._format_of_projection(name, stored, uses)
            if format or quantized:
                self._add(name, Projection(**common), format)
        elif is_grouped(original):
            if (transposed := proven_transposed(original)) is None:
                refuse(name, original, "on random inputs they are no product by runs of rows")
            format = self._formats.choose(f"{name}.experts")
            self._add(name, Stack(**common, transposed=transposed), format)

    def _add_table(self, name: str, common: dict[str, Any], format: Format | None) -> None:
        if (scale := proven_scale(self._built[name])) is not None:
            kept = getattr(self._model, "_keep_in_fp32_modules_strict", None) or ()
            float32 = any(word in kept for word in name.split("."))
            self._add(name, Table(**common, scale=scale, float32=float32), format)
        elif format:
            raise ValueError(f"quantize names '{name}', which does more than look up rows")

    def _format_of_projection(self, name: str, stored: str, uses: set[str]) -> Format | None:
        if not any(stored in taken for taken in self._quantizable.values()):
            return None
        # Jamba's Mamba layers compute with a projection's weight.
        if self._has_other_experts and uses - DESCRIPTIVE:
            return None
        format = self._formats.choose(name)
        return format if format and stored in self._quantizable[format] else None

    def _follow_ties(self) -> None:
        """A head that has no weight of its own shares a packed table. Any other tie ends."""
        stored = {self._names.target(name) for name in self._contents["plain"] if "head" in name}
        for target, source in self._model.all_tied_weights_keys.items():
            head, table = target.removesuffix(".weight"), source.removesuffix(".weight")
            if head not in self.modules and table not in self.modules:
                continue
            self.untied.add(target)
            is_linear = type(self._built.get(head)) is torch.nn.Linear
            is_own = head in self.modules or target in stored
            if is_linear and not is_own and isinstance(self.modules[table], Table):
                self.modules[head] = Tied(original=self._built[head], quantized=True, table=table)

    def _check_request(self) -> None:
        examples = [name for name in self._built if name.endswith(("experts", "o_proj"))]
        self._formats.require_all_used(examples[:2] or list(self.modules)[:2])
        if not self._formats.formats or any(one.options for one in self.modules.values()):
            return
        if not self._asked_of_quantized:
            raise ValueError(
                f"quantize is given, but the layers of {type(self._model).__name__} have no "
                "torch.nn.Linear whose K fits its format"
            )
        # All is quantized already, so loading refuses any format but the stored one.
        for name, format in self._asked_of_quantized.items():
            self.modules[name].options = format._asdict()

    @property
    def routes(self) -> bool:
        """Whether Turnout's blocks take the place of transformers' routers."""
        return any(isinstance(one, Block) for one in self.modules.values())

    @property
    def keeps_blocks(self) -> bool:
        return any(isinstance(one, Experts | Stack) for one in self.modules.values())
