"""Each fused projection, against `linear` alone and `linear` followed by the step in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch.nn.functional import conv1d, pad, silu

import turnout as tn
from turnout.cli.bench.comparison import Comparison, Entry
from turnout.cli.bench.problems import Matrix, Setting
from turnout.cli.bench.pytorch import activate
from turnout.cli.bench.shapes import LinearShape
from turnout.cli.measure.reference import TOLERANCES, relative_l2

NOTE = "linear is Turnout's alone; torch is that followed by the step in PyTorch."

_Results: TypeAlias = Sequence[torch.Tensor]
_FUSED_TOLERANCE = 5e-3
# Up to here a batch is taken to be decoding, with one token for each sequence.
_DECODING_TOKENS = 64


class _Weights(NamedTuple):
    whole: tn.Weight
    halves: tuple[tn.Weight, tn.Weight]


class _Fusion(NamedTuple):
    fused: Callable[[_Weights], _Results]
    step: Callable[[torch.Tensor], _Results]
    """The same in PyTorch, from the product. Like the fused call, it may update `carried`."""
    carried: torch.Tensor | None = None


def _cut(product: torch.Tensor, sizes: Sequence[int]) -> _Results:
    return [part.contiguous() for part in torch.split(product, list(sizes), -1)]


def _causal_conv(x: torch.Tensor, sizes: Sequence[int]) -> _Fusion:
    channels = sum(sizes[:3])
    sequences = len(x) if len(x) <= _DECODING_TOKENS else 1
    taps, state = x.new_empty(channels, 4).normal_(), x.new_zeros(sequences, 3, channels)
    batch = x.view(sequences, -1, x.shape[1])

    def step(product: torch.Tensor) -> _Results:
        u, z = torch.split(product.view(sequences, -1, sum(sizes)), [channels, sizes[3]], -1)
        rows = torch.cat([state, u], 1)
        state.copy_(rows[:, -3:])
        qkv = silu(conv1d(rows.mT, taps.to(u.dtype)[:, None], groups=channels)).mT
        return qkv.contiguous(), z.contiguous()

    return _Fusion(lambda w: tn.gdn_input_proj(batch, w.whole, sizes, taps, state), step, state)


def _grouped_conv(x: torch.Tensor, rows: int) -> _Fusion:
    length = 16 if len(x) % 16 == 0 else len(x)
    batch = x.view(-1, length, x.shape[1])
    base = x.new_empty(2, rows).normal_()
    delta = x.new_empty(len(batch), length, 2, rows // 16).normal_()
    residual = x.new_zeros(len(batch), length, rows)

    def step(product: torch.Tensor) -> _Results:
        u = product.view(-1, length, rows // 16, 16)
        taps = base.to(u.dtype).view(2, -1, 16) + delta[..., None]
        y = taps[:, :, 0] * u + taps[:, :, 1] * pad(u[:, :-1], (0, 0, 0, 0, 1, 0))
        return [residual.add_(y.flatten(2))]

    def fused(w: _Weights) -> _Results:
        return [tn.linear_dynamic_grouped_conv_add(batch, w.whole, base, delta, residual)]

    return _Fusion(fused, step, residual)


def _fusions(x: torch.Tensor, rows: int) -> dict[str, _Fusion]:
    residual = x.new_zeros(len(x), rows)
    sizes = [rows // 2, rows // 8, rows // 8, rows // 4]
    return {
        "linear_add": _Fusion(
            lambda w: [tn.linear_add(x, w.whole, residual)], lambda y: [residual.add_(y)], residual
        ),
        "linear_pair": _Fusion(
            lambda w: tn.linear_pair(x, *w.halves), lambda y: _cut(y, [rows // 2] * 2)
        ),
        "linear_swiglu": _Fusion(
            lambda w: [tn.linear_swiglu(x, w.whole)], lambda y: [activate(y, "swiglu")]
        ),
        "attn_input_proj": _Fusion(
            lambda w: tn.attn_input_proj(x, w.whole, sizes), lambda y: _cut(y, sizes)
        ),
        "gdn_input_proj": _Fusion(
            lambda w: tn.gdn_input_proj(x, w.whole, sizes),
            lambda y: _cut(y, [sum(sizes[:3]), sizes[3]]),
        ),
        "gdn_input_proj+conv": _causal_conv(x, sizes),
        "linear_dynamic_grouped_conv_add": _grouped_conv(x, rows),
    }


def _entries(
    fusion: _Fusion, x: torch.Tensor, copies: Sequence[_Weights], product: torch.Tensor
) -> dict[str, Entry]:
    def from_zero_state(call: Callable[[], _Results]) -> torch.Tensor:
        if fusion.carried is not None:
            fusion.carried.zero_()
        return torch.cat([part.flatten().float() for part in call()])

    def entry(call: Callable[[_Weights], _Results], right: torch.Tensor, limit: float) -> Entry:
        return Entry(
            lambda number: call(copies[number % len(copies)]),
            lambda: relative_l2(from_zero_state(lambda: call(copies[0])), right),
            limit,
        )

    expected = from_zero_state(lambda: fusion.step(product))
    return {
        "turnout": entry(fusion.fused, expected, _FUSED_TOLERANCE),
        "linear": entry(
            lambda w: [tn.linear(x, w.whole)], product.flatten(), TOLERANCES[16].linear
        ),
        "torch": entry(
            lambda w: fusion.step(tn.linear(x, w.whole)), expected, 3 * _FUSED_TOLERANCE
        ),
    }


def comparisons(
    shape: LinearShape, setting: Setting, tokens: Sequence[int]
) -> Iterator[Comparison]:
    if shape.rows % 16 != 0:
        raise ValueError(f"the projections need an N that is a multiple of 16, not {shape.name}")
    gate, up = (Matrix(shape.rows // 2, shape.columns, setting) for _ in range(2))
    on_host = [gate.weight.to("cpu"), up.weight.to("cpu")]
    copies = [
        _Weights(tn.Weight.concat(on_host).to(setting.device), (gate.quantize(), up.quantize()))
        for _ in range(setting.copy_count(2 * gate.weight.nbytes))
    ]
    for count in tokens:
        x = torch.randn(count, shape.columns, dtype=setting.dtype, device=setting.device)
        product = torch.cat([x.float() @ half.values.T for half in (gate, up)], 1)
        for name, fusion in _fusions(x, shape.rows).items():
            label = {"op": name, "shape": shape.name, "format": setting.format, "tokens": count}
            yield Comparison(label, _entries(fusion, x, copies, product), len(copies))
