"""Lookups in a packed table, and models whose embeddings are stored quantized."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import turnout as tn
from models import read_config, save_model, write_model
from moe_types import errors, load, own_model, save_shrunk
from producers import PRODUCERS
from support import random

TABLE = "model.embed_tokens."


@pytest.mark.parametrize("format", tn._core.formats)
def test_rows_are_the_weights_values(device, format):
    width = 256 if format in tn._core.quantized_formats else 43
    weight = tn.quantize(random(150, width).float(), format)
    values = torch.from_dlpack(weight.dequantize())
    table = tn.torch.Embedding(weight).to(device)
    ids = torch.randint(150, (3, 50), generator=torch.Generator().manual_seed(0))
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for some in (ids, ids.int().T, ids[:, ::7], ids[0, 0], ids[:0], torch.tensor([0, 149])):
            assert torch.equal(table.to(dtype)(some.to(device)).cpu(), values[some].to(dtype))


@pytest.mark.parametrize("bad", [-1, 70, 2**32])
def test_an_id_that_is_no_row(device, bad):
    table = tn.torch.Embedding(tn.quantize(random(70, 64), "w8")).to(device)
    ids = torch.tensor([3, bad], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"ids holds {bad} at element 1.*70 rows"):
            table(ids)
    else:
        assert table(ids).isnan().all(-1).tolist() == [False, True]
    with pytest.raises(TypeError, match="ids"):
        table(ids.float())


def test_it_compiles_whole_and_its_state_loads(device):
    table = tn.torch.Embedding(tn.quantize(random(70, 64), "nvfp4"), torch.float16).to(device)
    ids = torch.tensor([[5, 69, 0]], device=device)
    assert torch.equal(torch.compile(table, fullgraph=True, backend="aot_eager")(ids), table(ids))
    arguments = (ids, table._packed(), table._descriptor, 64, torch.float16)
    torch.library.opcheck(torch.ops.turnout.embedding.default, arguments)
    other = tn.torch.Embedding(tn.quantize(torch.zeros(70, 64), "w8"), torch.float16).to(device)
    other.load_state_dict(table.state_dict())
    assert torch.equal(copy.deepcopy(other)(ids), table(ids))


@pytest.mark.gpu
def test_a_graph_replays_with_other_ids():
    table = tn.torch.Embedding(tn.quantize(random(70, 64), "w4", group_size=32)).cuda()
    ids, others = torch.tensor([[1, 2], [69, 7]], device="cuda")
    expected = table(others)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = table(ids)
    ids.copy_(others)
    graph.replay()
    assert torch.equal(rows, expected)


def pack_table(plain, packed):
    packer, values = PRODUCERS["ct-w8a16"], load_file(plain / "model.safetensors")
    stored = dict(values)
    parts, values[f"{TABLE}weight"] = packer.pack(stored.pop(f"{TABLE}weight"))
    stored |= {TABLE + key: part for key, part in parts.items()}
    write_model(plain, values, read_config(plain))
    return write_model(
        packed, stored, read_config(plain) | {"quantization_config": packer.config()}
    )


@pytest.mark.parametrize(
    ("model_type", "tied"), [("qwen3_moe", False), ("qwen3_moe", True), ("gemma4_text", True)]
)
def test_a_stored_table_stays_packed(tmp_path, device, model_type, tied):
    plain = save_shrunk(tmp_path / "plain", model_type, tie_word_embeddings=tied)
    model, reference = load(pack_table(plain, tmp_path / "packed")), own_model(plain)
    model.tie_weights()
    assert errors(model, reference).max() < 1e-4
    assert model.get_input_embeddings().weight.format == "w8"
    assert any("lm_head" in name for name in model.state_dict()) != tied
    assert not list(model.lm_head.buffers())
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == reference.num_parameters(**options)
    moved = copy.deepcopy(model).to(device, torch.float16)
    del model
    assert errors(moved, reference).median() < 0.02


def test_a_table_is_quantized_only_by_name(tmp_path):
    reference = own_model(save_model(tmp_path, "dense"))
    assert type(load(tmp_path, quantize={"*": "w8"}).model.embed_tokens) is torch.nn.Embedding
    model = load(tmp_path, quantize={"embed_tokens": "w8"})
    assert model.model.embed_tokens.weight.format == "w8"
    assert 0 < errors(model, reference).max() < 0.02


@pytest.mark.parametrize(
    ("model_type", "table"), [("nemotron_h", "embeddings"), ("llama4_text", "embed_tokens")]
)
def test_a_model_may_ask_a_packed_weight_for_its_dtype_or_device(tmp_path, model_type, table):
    reference = own_model(save_shrunk(tmp_path, model_type))
    model = load(tmp_path, quantize={table: "w8", "lm_head": "w8"})
    assert 0 < errors(copy.deepcopy(model), reference).median() < 0.02


def test_an_embedding_that_does_more_is_refused(tmp_path, monkeypatch):
    from transformers.models.gemma4.modeling_gemma4 import Gemma4TextScaledWordEmbedding as Own

    packed = pack_table(save_shrunk(tmp_path / "plain", "gemma4_text"), tmp_path / "packed")
    forward = Own.forward
    monkeypatch.setattr(Own, "forward", lambda self, ids: forward(self, ids) + 1)
    with pytest.raises(tn.CheckpointError, match="embed_tokens' is quantized, but is no plain"):
        load(packed)
