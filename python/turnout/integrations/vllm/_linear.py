"""vLLM's linear layers."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers import linear
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from turnout import _core
from turnout.integrations.torch import _operators
from turnout.integrations.vllm import _engine
from turnout.integrations.vllm._source import ORDER, Source, as_matrix, copy_order, naming
from turnout.integrations.vllm._staging import Arrivals, Staging, check_dtype, check_shape

_QKV = {"q": 0, "k": 1, "v": 2}


class PackedLinear:
    """The product with one weight."""

    def __init__(self, config: Any, weight: _core.Weight) -> None:
        self._config = config
        self._numerics = _engine.numerics(config)
        self.weight = weight
        self._width = weight.shape[-1]
        self._descriptor = _core.buffers_of(weight)[1]
        _engine.add_to_cache_key(config, self._descriptor)

    def prepare(self, dtype: torch.dtype) -> None:
        _core.prepare_linear(self.weight, dtype, _engine.max_tokens(self._config), **self._numerics)

    def __call__(self, x: Tensor, memory: Tensor, bias: Tensor | None = None) -> Tensor:
        """`memory` is the weight's, as a tensor that a compiler can follow."""
        if _operators.needs_dispatch(x, bias):
            result: Tensor = _operators.linear(
                x, [memory], self._descriptor, bias, **self._numerics
            )
            return result
        return _core.linear(x, self.weight, bias, **self._numerics)

    def look_up(self, ids: Tensor, memory: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight's rows, as an embedding's."""
        result: Tensor = _operators.embedding(ids, [memory], self._descriptor, self._width, dtype)
        return result


class TurnoutLinearMethod(linear.LinearMethodBase):
    def __init__(self, config: Any, source: Source) -> None:
        self._config = config
        self._source = source
        self.uses_meta_device = source.is_online
        self._is_called = True

    def hand_over(self) -> _core.Weight:
        """Gives the weight to a layer that runs it in this module's place."""
        self._is_called = False
        return self._product.weight

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: object,
    ) -> None:
        self._parts = parts = list(output_partition_sizes)
        shape = (sum(parts), input_size_per_partition)
        with naming(layer.prefix):
            self._source.check_slice(
                shape,
                rows=parts if shape[0] < output_size else parts[:-1],
                columns=shape[1:] if shape[1] < input_size else (),
            )
            self._layout, declared = self._source.layout(shape), self._source.tensors(shape)
            uncut = self._source.tensors((shape[0], input_size))
        for suffix, tensor in declared.items():
            if suffix == ORDER:
                tensor["shape"] = (len(parts) * shape[1],)
            elif tensor["output_dim"] is None:
                tensor["shape"] = (len(parts),)
        self._staging = Staging("", self._layout.nbytes, declared, self.uses_meta_device)
        self._arrivals = Arrivals(layer.prefix)

        def parameter(name: str, tensor: dict[str, Any], data: Tensor) -> Any:
            if name == ORDER:
                return _order_parameter(layer.prefix, data, self._arrivals, len(parts))
            loader = _checked_loader(
                layer.prefix, name, uncut[name], weight_loader, self._arrivals, len(parts)
            )
            return _sliced_parameter(layer, tensor, shape[0], data=data, weight_loader=loader)

        self._staging.register(layer, parameter)
        self._product = PackedLinear(self._config, self._layout.view(self._staging.packed.data))
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        staging = self._staging
        if staging.is_packed(layer):
            return
        with naming(layer.prefix), staging.packing(layer) as memory:
            if self._arrivals or not _engine.is_dummy(self._config):
                self._arrivals.finish(dict.fromkeys(staging.required, len(self._parts)))
                self._source.pack(self._layout, memory, staging.tensors(layer), self._parts)
        if not hasattr(layer, "weight"):
            layer.weight = getattr(layer, next(iter(staging.required)))
        keep_to_method(layer)
        if self._is_called:
            self._product.prepare(layer.params_dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(x, layer.packed, bias)


class UnquantizedLinearMethod(linear.UnquantizedLinearMethod):
    """vLLM's own, for a module that stays in floats, but it refuses codes or a missing weight."""

    def create_weights(self, layer: Any, *sizes: object, **options: Any) -> None:
        load, name = WeakMethod(options.pop("weight_loader")), f"{layer.prefix}.weight"

        def load_floats(param: Tensor, loaded_weight: Tensor, *shard: Any, **named: Any) -> None:
            check_dtype(name, param.dtype, loaded_weight)
            load()(param, loaded_weight, *shard, **named)  # type: ignore[misc]

        super().create_weights(layer, *sizes, weight_loader=load_floats, **options)
        # Loading overwrites this mark, even in a model that goes past the loader.
        layer.weight.data.view(-1)[:1] = torch.nan

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data
        if not weight.is_meta and weight.flatten()[:1].isnan().any():
            raise ValueError(
                f"Turnout cannot load {layer.prefix}: by the checkpoint's quantization_config it "
                "is in floats, but the checkpoint has no such weight"
            )
        super().process_weights_after_loading(layer)


linear.register_weight_loader_v2_supported_method(TurnoutLinearMethod)


def keep_to_method(layer: Any) -> None:
    """DeepSeek's first projection would read a 16-bit `weight` itself."""
    if hasattr(layer, "_use_min_latency_gemm"):
        layer._use_min_latency_gemm = False


def _checked_loader(
    module: str,
    name: str,
    uncut: dict[str, Any],
    weight_loader: Callable[..., None],
    arrivals: Arrivals,
    parts: int,
) -> Callable[..., None]:
    """`uncut` declares the tensor with all ranks' columns."""
    # vLLM keeps a parameter's attributes for as long as its layer lives.
    load = WeakMethod(weight_loader)

    def load_part(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
        arrivals.check(name, param, loaded_weight)
        if param.dim() == 1 and loaded_weight.numel() == 1:  # A scalar may be stored as [1, 1].
            loaded_weight = loaded_weight.reshape(1)
        matrix = as_matrix(loaded_weight)
        if (axis := uncut["input_dim"]) is not None and matrix.dim() == 2:
            wanted = list(matrix.shape)
            wanted[axis] = uncut["shape"][axis]
            check_shape(f"{module}.{name}", wanted, matrix.shape)
        shard = () if loaded_shard_id is None else (loaded_shard_id,)
        load()(param, matrix, *shard)  # type: ignore[misc]
        several = loaded_shard_id if isinstance(loaded_shard_id, tuple) else shard
        arrivals.add(name, param, several or range(parts))

    return load_part


def _order_parameter(module: str, data: Tensor, arrivals: Arrivals, parts: int) -> Any:
    """The parts' orders, one after another."""

    def load_order(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
        arrivals.check_open(ORDER, param)
        shards = loaded_shard_id if isinstance(loaded_shard_id, tuple) else [loaded_shard_id]
        own = range(parts) if shards == [None] else [_QKV.get(shard, shard) for shard in shards]
        for part in own:
            copy_order(f"{module}.{ORDER}", param.data.view(parts, -1)[part], loaded_weight)
        arrivals.add(ORDER, param, own)

    param = torch.nn.Parameter(data, requires_grad=False)
    vars(param)["weight_loader"] = load_order
    return param


def _sliced_parameter(layer: Any, tensor: dict[str, Any], outputs: int, **common: Any) -> Any:
    """The class of a parameter tells vLLM how to cut a rank's slice from it."""
    rows, columns, block = tensor["output_dim"], tensor["input_dim"], tensor["block"][0]
    if rows is None:
        return parameters.PerTensorScaleParameter(**common)
    words = tensor["shape"][rows] // -(-outputs // block)  # At 3 bits, 32 zeros take 3.
    packing = {"packed_dim": rows, "packed_factor": Fraction(block, words)}
    if columns is None:
        return parameters.PackedColumnParameter(output_dim=rows, **packing, **common)
    if words > 1:
        return parameters.PackedvLLMParameter(
            output_dim=rows, input_dim=columns, **packing, **common
        )
    if block == 1:
        return parameters.ModelWeightParameter(output_dim=rows, input_dim=columns, **common)
    layer.weight_block_size = tensor["block"]
    return parameters.BlockQuantScaleParameter(output_dim=rows, input_dim=columns, **common)
