"""`turnout inspect` and `turnout quantize`."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

import turnout as tn
from models import (
    assert_matches_transformers,
    by_module,
    pack_model,
    read_config,
    save_model,
    write_model,
)
from producers import PRODUCERS
from support import assert_close, random, values_of
from turnout import _core
from turnout.cli import main
from turnout.integrations.hf._formats import Formats


def report_of(capsys, *words, status=0):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def error_of(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words)]) == 1
    return capsys.readouterr().err


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def tensors_of(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", "qwen2")


@pytest.mark.parametrize("producer", ["modelopt", "ct-w4a16-zeros"])
def test_inspect_reports_formats_memory_and_unused_tensors(capsys, tmp_path, model, producer):
    packed, packer = tmp_path / "packed", PRODUCERS[producer]
    pack_model(model, packed, packer.config(), by_module(packer))
    report = report_of(capsys, "inspect", packed)
    assert (report["family"], report["moe"]["layers"], report["problems"]) == (
        "qwen2_moe",
        [0, 1],
        [],
    )
    assert report["stored_bytes"] == sum(tensor.nbytes for tensor in tensors_of(packed).values())

    parts = {part["name"]: part for part in report["parts"]}
    up = parts["model.layers.*.mlp.experts.*.up_proj"]
    one = tn.Checkpoint(packed).weight("model.layers.0.mlp.experts.0.up_proj")
    assert (up["format"].split()[0], up["count"], up["loaded_bytes"]) == (
        packer.format,
        12,
        12 * one.nbytes,
    )
    assert parts["model.layers.*.self_attn.k_proj"]["format"] == "bfloat16"
    unused = {group["name"].split(".")[-1] for group in report["unused"]}
    assert unused == ({"input_scale"} if producer == "modelopt" else set())
    assert main(["inspect", str(packed)]) == 0
    assert "experts.*.up_proj" in capsys.readouterr().out


def test_inspect_says_what_would_not_load(capsys, model):
    tensors = tensors_of(model)
    tensors["model.layers.1.self_attn.q_proj.pre_quant_scale"] = torch.ones(256)
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(4, 4)
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    report = report_of(capsys, "inspect", write_model(model, tensors, read_config(model)), status=1)
    assert "experts.3.up_proj.weight" in report["problems"][0]
    assert "pre_quant_scale" in report["problems"][1]
    assert len(report["unused"]) == 2


@pytest.mark.parametrize("family", ["deepseek", "gpt-oss", "llama4"])
def test_run_checks_each_kind_of_layer(tmp_path, family):
    from turnout.cli.run.arrays import random_tokens, to_numpy
    from turnout.cli.run.check import check
    from turnout.cli.run.source import open_source

    with open_source(str(save_model(tmp_path, family)), None, "mxfp4") as source:
        layer = source.load("cpu")
        x = tn._core.copy_to(random_tokens(50, layer.hidden_size), "cpu")
        error = check(source, layer, to_numpy(layer(x)), to_numpy(layer.route(x)[0]), 16)
        assert error["within_tolerance"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("nvfp4", 0.082),
        ("w8", 0.0054),
        ("w8 --group-size -1", 0.007),
        ("w4 --group-size 128", 0.098),
        ("w4 --zero-points", 0.078),
    ],
)
def test_compressed_tensors_reads_what_quantize_writes(capsys, tmp_path, model, options, error):
    (model / "tokenizer.json").write_text("{}")
    out = tmp_path / "out"
    report = report_of(
        capsys, "quantize", model, out, "--shard-mb", 1, "--format", *options.split()
    )
    assert (out / "tokenizer.json").read_text() == "{}"
    assert (out / "model.safetensors.index.json").exists()

    config = QuantizationConfig.model_validate(read_config(out)["quantization_config"])
    compressor = BaseCompressor.get_value_from_registry(config.format)
    written, checkpoint, errors = tensors_of(out), tn.Checkpoint(out), []
    for name, tensor in tensors_of(model).items():
        module = name.removesuffix(".weight")
        if name in written:
            assert torch.equal(written[name], tensor)
            assert module == name or module in config.ignore
            continue
        prefix = f"{module}."
        state = {k.removeprefix(prefix): v for k, v in written.items() if k.startswith(name)}
        state["weight_scale"] = state["weight_scale"].float()
        theirs = compressor.decompress(state, config.config_groups["group_0"])["weight"].double()
        precision = 2**-8 if options == "nvfp4" else 0
        ours = values_of(checkpoint.weight(module))
        torch.testing.assert_close(ours, theirs, rtol=precision, atol=0)
        if ".layers.1." in name:
            errors.append([(ours - tensor).square().sum(), tensor.double().square().sum()])
    squares = torch.tensor(errors).sum(0)
    assert report["layer_errors"]["1"] == pytest.approx(float(squares[0] / squares[1]) ** 0.5)
    assert report["layer_errors"]["1"] == pytest.approx(error, rel=0.1)
    assert {"model.embed_tokens", "model.layers.0.mlp.gate", "model.norm"} < set(config.ignore)
    if options == "nvfp4":
        scales = [written[f"model.layers.0.self_attn.{p}_proj.weight_global_scale"] for p in "qkv"]
        assert scales[0] == scales[1] == scales[2]


@pytest.mark.parametrize("family", ["granite", "gpt-oss", "llama4"])
def test_stacked_experts_are_written_one_by_one(tmp_path, family):
    model = save_model(tmp_path / "model", family)
    assert main(["quantize", str(model), str(tmp_path / "out"), "--format", "w8"]) == 0
    x = random(9, 256)
    at_load = tn.Checkpoint(model).moe(1, quantize="w8")
    assert torch.equal(tn.Checkpoint(tmp_path / "out").moe(1)(x), at_load(x))


def test_transformers_loads_it_and_an_uneven_matrix_is_ignored(capsys, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=72,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    plain = transformers.LlamaForCausalLM(config)
    plain.save_pretrained(tmp_path / "model")
    report = report_of(capsys, "quantize", tmp_path / "model", tmp_path / "out", "--format", "w8")
    assert report["matrices"] == 6
    assert "model.layers.0.mlp.down_proj" in report["ignored"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ids = torch.arange(16)[None]
    with torch.no_grad():
        assert_close(loaded(ids).logits, plain(ids).logits, (1e-2, 2e-2))


def test_transformers_loads_w8_experts_and_others_get_a_warning(capsys, tmp_path, model):
    assert report_of(capsys, "quantize", model, tmp_path / "a", "--format", "w8")["warnings"] == []
    assert_matches_transformers(tn.Checkpoint(tmp_path / "a").moe(1), tmp_path / "a")
    report = report_of(capsys, "quantize", model, tmp_path / "b", "--format", "nvfp4")
    assert "transformers" in report["warnings"][0]


@pytest.mark.parametrize(
    "name", ["mlp.experts.0.up_proj.pre_quant_scale", "self_attn.q_proj.lora_A.weight"]
)
def test_both_refuse_what_would_change_the_result(capsys, tmp_path, model, name):
    tensors = tensors_of(model) | {f"model.layers.0.{name}": torch.ones(32, 256)}
    write_model(model, tensors, read_config(model))
    assert name in error_of(capsys, "inspect", model)
    assert name in error_of(capsys, "quantize", model, tmp_path / "out", "--format", "w8")


def test_inspect_finds_an_expert_stored_unlike_the_others(capsys, model):
    tensors, name = tensors_of(model), "model.layers.0.mlp.experts.1.up_proj.weight"
    write_model(model, tensors | {name: tensors[name].half()}, read_config(model))
    assert "with which it is stacked" in error_of(capsys, "inspect", model)


def test_stacks_of_an_unknown_family_are_listed_as_ignored(capsys, tmp_path):
    model = save_model(tmp_path / "model", "llama4")
    write_model(model, tensors_of(model), read_config(model) | {"model_type": "other"})
    report = report_of(capsys, "quantize", model, tmp_path / "out", "--format", "w4")
    assert "model.layers.1.feed_forward.experts.down_proj" in report["ignored"]


def test_the_draft_and_the_working_directory_are_guarded(capsys, tmp_path, model, monkeypatch):
    source = model.rename(tmp_path / ".out.partial")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    assert "source" in error_of(capsys, "quantize", source, tmp_path / "out", "--format", "w8")
    assert "working directory" in error_of(capsys, "quantize", source, ".", "--format", "w8")
    assert contents(tmp_path) == before


def test_nothing_is_replaced_without_force_nor_ever_the_source(capsys, tmp_path, model):
    out, notes = tmp_path / "out", tmp_path / "notes"
    notes.mkdir()
    (notes / "config.json").write_text('{"editor": "vim"}')
    assert main(["quantize", str(model), str(out), "--format", "w4"]) == 0
    (tmp_path / "config.json").write_text("{}")
    before = contents(tmp_path)
    assert "--force" in error_of(capsys, "quantize", model, out, "--format", "w8")
    for target, cause in ((model, "source"), (tmp_path, "source"), (notes, "not a checkpoint")):
        assert cause in error_of(capsys, "quantize", model, target, "--format", "w8", "--force")
    assert "quantized already" in error_of(capsys, "quantize", out, notes / "x", "--format", "w8")
    assert contents(tmp_path) == before
    assert main(["quantize", str(model), f"{out}/", "--format", "w8", "--force"]) == 0
    assert tn.Checkpoint(out).weight("model.layers.0.self_attn.q_proj").format == "w8"
    assert contents(tmp_path).keys() == before.keys()


def test_a_bad_value_a_full_disk_or_an_interrupt_leaves_nothing(capsys, tmp_path, model):
    words = ["quantize", str(model), str(tmp_path / "out"), "--format", "nvfp4"]
    before = contents(tmp_path)
    full = subprocess.run(
        [sys.executable, "-m", "turnout", *words],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)),
        capture_output=True,
        text=True,
    )
    assert (full.returncode, "cannot be written" in full.stderr) == (1, True)
    with pytest.raises(KeyboardInterrupt):
        quantize(model, tmp_path / "out", lambda *_: signal.raise_signal(signal.SIGINT))
    assert contents(tmp_path) == before

    tensors = tensors_of(model)
    tensors["model.layers.1.self_attn.v_proj.weight"][5, 7] = torch.nan
    write_model(model, tensors, read_config(model))
    assert "v_proj.weight': the value at [5, 7] is NaN" in error_of(capsys, *words)
    assert contents(tmp_path).keys() == before.keys()


def quantize(model, out, progress):
    options = {"zero_points": False, "force": False, "shard_bytes": 10**9}
    _core.quantize_model(
        tn.Checkpoint(model), out, Formats("w8", None), **options, progress=progress
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_leaves_no_output_and_the_next_run_tidies_up(tmp_path, model):
    out = tmp_path / "out"
    if (child := os.fork()) == 0:
        try:
            quantize(model, out, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert not out.exists()

    def meanwhile(*_):
        with pytest.raises(tn.CheckpointError, match="another process"):
            quantize(model, out, print)

    quantize(model, out, meanwhile)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
