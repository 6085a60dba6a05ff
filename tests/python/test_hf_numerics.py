"""`activation_bits` and `batch_invariant` reach every product of a whole model."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turnout as tn
from models import save_model
from moe_types import TOKENS, load, save_shrunk
from turnout import _core

OPTIONS = {"activation_bits": 8, "batch_invariant": True}
CALLS = [
    (_core, "linear"),
    (_core, "linear_three"),
    (_core, "gather_qmm"),
    (_core.MoE, "__call__"),
    (_core.Experts, "__call__"),
]


class Dispatching(TorchDispatchMode):
    """Under any mode, modules go through `torch.ops.turnout`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("dense", {"linear"}),
        ("qwen3", {"linear", "linear_three", "MoE"}),
        ("phimoe", {"linear", "Experts"}),
        ("jetmoe", {"linear", "gather_qmm"}),
    ],
)
def test_every_product_gets_the_options(tmp_path, monkeypatch, model_type, expected):
    if model_type in ("dense", "qwen3"):
        folder = save_model(tmp_path, model_type)
        model = load(folder, quantize={"embed_tokens": "w8", "*": "w8"}, **OPTIONS)
        assert (type(model.lm_head).__name__ == "TiedHead") == (model_type == "dense")
    else:
        model = load(save_shrunk(tmp_path, model_type), quantize="w8", **OPTIONS)
    seen = set()
    for owner, name in CALLS:
        label = name if owner is _core else owner.__name__

        def spy(*arguments, label=label, call=getattr(owner, name), **keywords):  # noqa: B008
            assert OPTIONS.items() <= keywords.items(), label
            seen.add(label)
            return call(*arguments, **keywords)

        monkeypatch.setattr(owner, name, spy)
    for mode in (contextlib.nullcontext(), Dispatching()):
        seen.clear()
        with torch.no_grad(), mode:
            model(TOKENS)
        assert expected <= seen


def test_a_config_keeps_the_options_and_refuses_other_bits():
    config = tn.hf.TurnoutConfig.from_dict(tn.hf.TurnoutConfig(**OPTIONS).to_dict())
    assert (config.activation_bits, config.batch_invariant) == (8, True)
    with pytest.raises(ValueError, match="activation_bits is 4"):
        tn.hf.TurnoutConfig(activation_bits=4)


def test_ranks_refuse_batch_invariance():
    with pytest.raises(ValueError, match="batch_invariant"):
        tn.hf.from_pretrained("unused", comm=object(), batch_invariant=True)
