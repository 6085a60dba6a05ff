"""Reads the weights of a gate whose product Turnout computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from turnout import _core
from turnout.integrations.vllm import _engine


def on_host(param: Tensor) -> Tensor:
    return param.data.to("cpu", copy=True)


def is_in_floats(gate: Any) -> bool:
    return isinstance(gate, torch.nn.Linear) or isinstance(
        gate.quant_method, UnquantizedLinearMethod
    )


class GateMethod(UnquantizedLinearMethod):
    """`use` gets the weight and the bias, on the host, whenever they load."""

    def __init__(self, config: Any, use: Callable[[Tensor, Tensor | None], None]) -> None:
        self._config, self._use = config, use

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = on_host(layer.weight)
        # A router's size depends on its precision, and real weights must fit there later.
        if _engine.is_dummy(self._config):
            weight = weight.to(_engine.stored_dtype(self._config))
        self._use(weight, None if layer.bias is None else on_host(layer.bias))


class RouterParts:
    """Keeps a router's tensors, since a reload brings them one at a time."""

    def __init__(
        self,
        top_k: int,
        routing: _core.Routing,
        selection_bias: Tensor | None,
        use: Callable[[_core.Router], None],
    ) -> None:
        self._top_k, self._routing, self._use = top_k, routing, use
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self._selection_bias: Tensor | None = None
        if selection_bias is not None:
            self._selection_bias = torch.zeros(len(selection_bias), device="cpu")
            # A reload writes this parameter in place, and tells no method.
            vars(selection_bias)["weight_loader"] = self._load_selection_bias

    def set_gate(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._publish()

    def _load_selection_bias(self, param: Tensor, loaded_weight: Tensor) -> None:
        param.data.copy_(loaded_weight)
        self._selection_bias = on_host(param)
        self._publish()

    def _publish(self) -> None:
        if self._weight is not None:
            biases = self._bias, self._selection_bias
            self._use(_core.Router(self._weight, self._top_k, self._routing, *biases))
