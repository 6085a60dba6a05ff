"""Loads and packs one of the two stacks of weights that a layer's experts have."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

from turnout.integrations.vllm._source import ORDER, Source, as_matrix, copy_order
from turnout.integrations.vllm._staging import Arrivals, Staging, check_shape

# `Experts` takes a view of a gated weight only if its halves start at multiples of this.
PANEL_ROWS = 64


class _LoadedParameter(torch.nn.Parameter):
    """gpt-oss copies unquantized experts into their parameters, past the loaders."""

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        vars(self)["weight_loader"](self, other, "", None, None)
        return self


class ExpertStack:
    """For each expert, `parts` matrices of one shape: gate and up, or one alone."""

    def __init__(
        self,
        layer: Any,
        prefix: str,
        source: Source,
        shape: tuple[int, int],
        parts: int,
        interleaved: bool,
    ) -> None:
        self._source = source
        self._experts: int = layer.local_num_experts
        self._rows, columns = shape
        self._parts = parts
        self._interleaved = interleaved
        self._pitch = self._rows + (-self._rows % PANEL_ROWS if parts > 1 else 0)
        self._matrix = source.tensors(shape)
        declared = {}
        for suffix, tensor in self._matrix.items():
            sizes = list(tensor["shape"])
            if tensor["output_dim"] is not None:
                sizes[tensor["output_dim"]] *= parts
            else:
                sizes = [parts, columns] if suffix == ORDER else [parts]
            declared[suffix] = tensor | {"shape": (self._experts, *sizes)}
        self._layout = source.layout((self._experts, parts * self._pitch, columns))
        self.staging = Staging(prefix, self._layout.nbytes, declared, source.is_online)
        self.weight = self._layout.view(self.staging.packed.data)
        self.arrivals = Arrivals(layer.layer_name)
        ranks, is_down = layer.moe_config.tp_size, prefix == "w2_"
        uncut = (self._rows, columns * ranks) if is_down else (self._rows * ranks, columns)
        shapes = {self.staging.name_of(s): t["shape"] for s, t in source.tensors(uncut).items()}

        def parameter(name: str, tensor: dict[str, Any], data: Tensor) -> torch.nn.Parameter:
            param = _LoadedParameter(data, requires_grad=False)
            # Of a stack that is stored transposed, vLLM turns only the scales of a "block".
            sliced = "channel" if tensor["input_dim"] is None else "block"
            vars(param).update(
                weight_loader=_checked_loader(name, shapes[name], layer, self.arrivals, parts),
                quant_method="tensor" if tensor["output_dim"] is None else sliced,
                is_transposed=tensor["output_dim"] == 1,
            )
            return param

        self.staging.register(layer, parameter)

    def pack(self, layer: Any, may_be_empty: bool) -> None:
        staging = self.staging
        with staging.packing(layer) as memory:
            if may_be_empty and not self.arrivals:
                return
            names = map(staging.name_of, staging.required)
            self.arrivals.finish(dict.fromkeys(names, self._experts * self._parts))
            stacks = staging.tensors(layer)
            for expert in range(self._experts):
                for part in range(self._parts):
                    tensors = {s: self._part(s, stack[expert], part) for s, stack in stacks.items()}
                    place = (expert, part * self._pitch)
                    self._source.pack(self._layout, memory, tensors, [self._rows], *place)

    def _part(self, suffix: str, merged: Tensor, part: int) -> Tensor:
        declared = self._matrix[suffix]
        if (axis := declared["output_dim"]) is None:
            return merged[part].view(declared["shape"])
        if self._interleaved:
            return merged[part :: self._parts].contiguous()
        return merged.chunk(self._parts, axis)[part].contiguous()


def bias_parameter(layer: Any, size: int, parts: int) -> torch.nn.Parameter:
    """[experts, size], where `parts` projections share `size`."""
    local_id, rank = layer.expert_map_manager.map_global_to_local, layer.moe_config.tp_rank

    def load_bias(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        if shard_id is None:
            _load_whole(param, loaded_weight)
        elif (expert := local_id(expert_id)) < 0:
            return False
        elif shard_id == "w2":  # The ranks' results are summed, so only one adds it.
            param.data[expert].copy_(loaded_weight * (rank == 0))
        else:
            own = param.data[expert].chunk(parts)[("w1", "w3").index(shard_id)]
            own.copy_(loaded_weight.narrow(0, rank * len(own), len(own)))
        return True

    zeros = torch.zeros(layer.local_num_experts, size, dtype=layer.params_dtype)
    param = _LoadedParameter(zeros, requires_grad=False)
    vars(load_bias)["supports_moe_loading"] = True
    vars(param)["weight_loader"] = load_bias
    return param


def _load_whole(param: Tensor, loaded_weight: Tensor) -> None:
    """gpt-oss cuts a rank's share of all the experts itself."""
    param.data.copy_(loaded_weight.reshape(param.shape))


def _checked_loader(
    name: str, shape: Sequence[int], layer: Any, arrivals: Arrivals, parts: int
) -> Callable[..., Any]:
    """`shape` is that of one projection's tensor in the checkpoint."""
    # vLLM keeps a parameter's attributes for as long as its layer lives.
    load = WeakMethod(layer.weight_loader)
    local_id = layer.expert_map_manager.map_global_to_local
    module = layer.layer_name
    kind = name.replace("biases", "offsets")  # vLLM tells how to cut a tensor by its name.

    def load_expert(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        if expert_id is not None and local_id(expert_id) < 0:
            return False
        if name.endswith(ORDER):
            arrivals.check_open(name, param)
            place = param.data[local_id(expert_id), int(shard_id == "w3")]
            copy_order(weight_name, place, loaded_weight)
            arrivals.add(name, param, [(expert_id, shard_id)])
            return True
        arrivals.check(name, param, loaded_weight)
        if shard_id is None:
            _load_whole(param, loaded_weight)
            arrivals.add(name, param, range(len(param) * parts))
            return True
        given = as_matrix(loaded_weight)
        is_stack = given.dim() == 3
        check_shape(f"{module}.{expert_id}.{name}", shape, given.shape[is_stack:])
        if load()(param, given, kind, shard_id, expert_id, True):  # type: ignore[misc]
            experts = range(len(param)) if is_stack else [expert_id]
            arrivals.add(name, param, [(expert, shard_id) for expert in experts])
        return True

    vars(load_expert)["supports_moe_loading"] = True
    return load_expert
