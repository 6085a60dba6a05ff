"""Weights with a column order, and the models of GPTQ's desc_act that have them."""

import copy
import pickle

import pytest
import torch
import transformers

import turnout as tn
from models import assert_matches_transformers, pack_model, save_model
from producers import KFirst, order_for, shuffled
from ranks import on_threads
from support import LINEAR, MOE, assert_close, random, values_of
from turnout._core import model_contents


def reordered(rows, order, device="cpu"):
    """A weight, and its values."""
    plain = tn.quantize(random(rows, len(order), device=device), "w4")
    codes = {k: torch.from_dlpack(v).to(device) for k, v in plain.to_codes().items()}
    weight = tn.Weight.from_codes("w4", **codes, column_order=order)
    return weight, values_of(plain)[:, order.argsort()]


def test_joining_and_slicing(device):
    (a, first), (b, second) = (reordered(n, shuffled(96), device) for n in (70, 9))
    joined = tn.Weight.concat([a, b])
    assert torch.equal(values_of(joined), torch.cat([first, second]))
    assert torch.equal(values_of(joined.slice(0, 70, 79)), second)
    other, third = reordered(9, shuffled(96, 1), device)
    plain = tn.quantize(random(9, 96, device=device), "w4")
    stack = tn.Weight.stack([plain, b, other])
    assert torch.equal(values_of(stack), torch.stack([values_of(plain), second, third]))
    for unlike in (other, plain):
        with pytest.raises(ValueError, match=r"part 1: its column order.*differs"):
            tn.Weight.concat([a, unlike])
    with pytest.raises(ValueError, match=r"\[0, 32\).*column order"):
        a.slice(1, 0, 32)


def test_a_gradient_is_refused(device):
    layer = tn.torch.Linear(reordered(8, shuffled(64), device)[0])
    y = layer(random(3, 64, device=device).bfloat16().requires_grad_())
    with pytest.raises(ValueError, match="desc_act"):
        y.sum().backward()


def test_packing_into_memory(device):
    layout = tn.WeightLayout("w4", (2, 16, 64), reordered=True)
    assert pickle.loads(pickle.dumps(layout)) == layout != tn.WeightLayout("w4", (2, 16, 64))
    memory = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
    (rows, values), (other, _) = (reordered(8, shuffled(64, seed), device) for seed in (0, 1))
    for row in (0, 8):
        layout.pack(memory, rows, expert=1, row=row)
    before = memory.clone()
    with pytest.raises(ValueError, match="differs"):
        layout.pack(memory, other, expert=1)
    assert torch.equal(memory, before)
    expected = torch.stack([torch.zeros(16, 64), values.repeat(2, 1)])
    assert torch.equal(values_of(layout.view(memory)), expected)
    plain = tn.WeightLayout("w4", (8, 64))
    with pytest.raises(ValueError, match="not reordered"):
        plain.pack(memory[: plain.nbytes], rows)


@pytest.mark.parametrize(
    ("format", "order", "words"),
    [
        ("w4", torch.arange(64) // 2, r"at \[1\] is 0; it must have each of 0 to 63 once"),
        ("w4", torch.arange(64) + 1, r"at \[63\] is 64"),
        ("w4", torch.arange(64) - 2**32, r"at \[0\] is -4294967296"),
        ("w4", torch.arange(32), r"is \[32\].*needs \[64\]"),
        ("w4", torch.arange(64.0), "float32; expected int32 or int64"),
        ("nvfp4", torch.arange(64), "nvfp4 takes no column order"),
    ],
)
def test_bad_orders(format, order, words):
    codes = tn.quantize(random(8, 64), format).to_codes()
    with pytest.raises((TypeError, ValueError), match=words):
        tn.Weight.from_codes(format, **codes, column_order=order)


def test_operators_that_would_drop_it_refuse():
    weight, _ = reordered(8, shuffled(64))
    with pytest.raises(ValueError, match="column order"):
        tn.gather_qmm(random(1, 2, 64), tn.Weight.stack([weight]))
    with pytest.raises(ValueError, match="column order"):
        tn.torch.Embedding(weight)(torch.tensor([1]))


@pytest.mark.parametrize("bits", [16, 8])
def test_large_batches(device, bits):
    (gate_up, first), (down, second) = (reordered(1024, shuffled(k), device) for k in (1024, 512))
    x = random(4096 if device != "cpu" else 70, 1024, device=device) / 32
    tolerance = LINEAR if bits == 16 else (0.06, 0.1)
    both = x.cpu().double() @ first.T
    assert_close(tn.linear(x, gate_up, activation_bits=bits), both, tolerance)
    experts = tn.Experts(tn.Weight.stack([gate_up] * 2), tn.Weight.stack([down] * 2))
    ids = torch.arange(len(x), device=device)[:, None] % 2
    found = experts(x, ids, torch.ones_like(x[:, :1]), activation_bits=bits)
    gate, up = both.chunk(2, 1)
    expected = (torch.nn.functional.silu(gate) * up) @ second.T
    assert_close(found, expected, MOE if bits == 16 else (0.12, 0.2))


def save_desc_act(folder, family, producer, order=order_for):
    def pack(name, tensor):
        if "_proj" not in name or tensor.dim() != 2:
            return None
        parts, values = producer.pack(tensor, order(name, tensor))
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    plain = save_model(folder / "plain", family)
    pack_model(plain, folder / "packed", producer.config(), pack)
    return folder / "packed", plain


@pytest.mark.parametrize(
    ("family", "bits", "group"), [("qwen2", 4, 64), ("deepseek", 3, 32), ("qwen3", 8, 128)]
)
def test_whole_models(tmp_path, device, family, bits, group):
    packed, plain = save_desc_act(tmp_path, family, KFirst("gptq", bits, group, desc_act=True))
    assert_matches_transformers(tn.Checkpoint(packed).moe(1, device=device), plain)

    dtype = torch.float32 if device == "cpu" else torch.float16
    tokens = torch.arange(2, 20)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)(tokens)
    model = tn.hf.from_pretrained(packed, device=device, dtype=dtype)
    with torch.no_grad():
        logits = model(tokens.to(device)).logits
        assert_close(
            logits, expected.logits.detach(), (1e-4, 1e-3) if device == "cpu" else (0.05, 0.2)
        )
        again = pickle.loads(pickle.dumps(copy.deepcopy(model).cpu())).to(device)
        again.load_state_dict(state := model.state_dict())
        assert torch.equal(again(tokens.to(device)).logits, logits)
    del state[next(key for key in state if key.endswith("column_order"))]
    with pytest.raises(RuntimeError, match="column_order is missing"):
        again.load_state_dict(state, strict=False)


@pytest.mark.parametrize("bits", [16, 8])
def test_across_ranks(tmp_path, device, bits):
    packed, _ = save_desc_act(tmp_path, "qwen2", KFirst("gptq", group=32, desc_act=True))
    checkpoint, x = tn.Checkpoint(packed), random(2, 9, 256, device=device)

    def work(comm):
        return checkpoint.moe(1, comm=comm, max_tokens=16)(x[comm.rank], activation_bits=bits)

    found = torch.stack(on_threads(2, work, device, timeout=120))
    assert_close(
        found, checkpoint.moe(1, device=device)(x).cpu(), MOE if bits == 16 else (0.1, 0.2)
    )


def test_gate_and_up_must_share_their_order(tmp_path):
    def order(name, tensor):
        return shuffled(tensor.shape[1], int("1.mlp.experts.4.up" in name))

    packed, _ = save_desc_act(tmp_path, "qwen3", KFirst("gptq", desc_act=True), order)
    words = r"experts\.4\.up_proj\.g_idx' differs from .*experts\.4\.gate_proj\.g_idx"
    with pytest.raises(tn.CheckpointError, match=words):
        tn.Checkpoint(packed).moe(1)
    with pytest.raises(tn.CheckpointError, match=words):
        model_contents(tn.Checkpoint(packed), None, None)
