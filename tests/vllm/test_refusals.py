"""What the plug-in cannot run fails at start-up, by name."""

import subprocess

import pytest

from cases import Case, quantization_config


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("model"), "qwen3", "ct-fp8-row")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"enable_lora": True}, "does not support LoRA"),
        ({"cpu_offload_gb": 1}, "does not support --cpu-offload-gb"),
        ({"moe_backend": "marlin"}, "does not support --moe-backend marlin"),
        ({"additional_config": {"turnout": {"quantize": "w8"}}}, "already quantized"),
        ({"additional_config": {"turnout": {"format": "w8"}}}, "{'format': 'w8'}"),
        ({"additional_config": {"turnout": {"activation_bits": 4}}}, "must be 16 or 8"),
    ],
)
def test_settings(run, case, options, words):
    assert words in run(case.job(options))["error"]


@pytest.mark.parametrize(
    ("dropped", "settings", "words"),
    [
        ("1.mlp.experts.2.up_proj.weight_scale", {}, "11 of the 12 tensors for w13_weight_scale"),
        ("0.self_attn.k_proj.weight", {}, "2 of the 3 tensors for weight"),
        (None, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (None, {"ignore": ["re:.*gate$"]}, "lm_head.weight: it is torch.bfloat16"),
        (None, {"ignore": ["lm_head", "re:.*(gate|up_proj)$"]}, "are one product"),
        (None, {"ignore": ["lm_head", "re:.*(gate|o_proj)$"]}, "o_proj.weight: it is torch.float8"),
    ],
)
def test_checkpoints(run, case, tmp_path, dropped, settings, words):
    def without(tensors):
        return {name: t for name, t in tensors.items() if name != f"model.layers.{dropped}"}

    assert words in run(case.changed(tmp_path, without, settings))["error"]


@pytest.mark.parametrize(
    ("producer", "special", "words"),
    [
        ("ct-w4a16", {"o_proj": "ct-w8a16"}, "o_proj.weight_packed: it has shape [256, 64]"),
        ("ct-w8a16", {"down_proj": "ct-w4a16"}, "w2_weight_packed: it has shape [256, 16]"),
    ],
    ids=["larger", "smaller"],
)
def test_codes_of_another_width_than_the_config_says(run, tmp_path, producer, special, words):
    case = Case(tmp_path / "source", "qwen3", producer, special=special)
    job = case.changed(tmp_path, dict, quantization_config(producer))
    assert words in run(job)["error"]


def test_codes_that_a_model_skips(run, tmp_path, release):
    if release >= (0, 35):
        pytest.skip("in this release Gemma-4 itself refuses them")
    case = Case(tmp_path / "source", "gemma4", "gptq")
    job = case.changed(tmp_path, dict, {"dynamic": {"-:.*o_proj": {}}})
    assert "o_proj: by the checkpoint's quantization_config it is in floats" in run(job)["error"]


def test_a_missing_weight_in_floats(run, tmp_path):
    case = Case(tmp_path / "source", "qwen3", "ct-nvfp4", special={"o_proj": None})
    job = case.changed(tmp_path, lambda old: {n: t for n, t in old.items() if "o_proj" not in n})
    assert "o_proj: by the checkpoint's quantization_config it is in floats" in run(job)["error"]


@pytest.mark.parametrize(
    ("producer", "suffix"),
    [
        ("gptq", "qweight"),
        ("ct-w4a16-zeros", "weight_zero_point"),
        ("mlx-3", "scales"),
        ("ct-fp8-blocks", "weight_scale"),
    ],
)
def test_rows_that_llama4_cannot_reorder(run, tmp_path, producer, suffix):
    assert f"cannot do so in {suffix};" in run(Case(tmp_path, "llama4", producer).job())["error"]


def test_norms_that_mlx_has_shifted(run, tmp_path, release):
    if release < (0, 35):
        pytest.skip("this release has no Qwen3.5 for text alone")
    layers = {"layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    case = Case(tmp_path / "source", "qwen3.5", "mlx-3", **layers, **heads)

    def converted(tensors):
        return {name: t.mT if "conv1d" in name else t for name, t in tensors.items()}

    assert "mlx-lm also adds 1" in run(case.changed(tmp_path, converted))["error"]


def test_a_column_order_that_the_config_denies(run, tmp_path):
    case = Case(tmp_path / "source", "qwen3", "gptq-desc-act")
    job = case.changed(tmp_path, dict, {"desc_act": False})
    assert "g_idx that reorders columns" in run(job)["error"]


def test_a_column_order_cannot_be_cut(start):
    output, _ = start("-c", CUT_ORDER, stdout=subprocess.PIPE).communicate()
    assert "desc_act spreads each group" in output


def test_a_models_own_class_of_experts(run, case):
    assert "vLLM's OwnExperts is not supported" in run(case.job(lone=["own_experts"]))["error"]


CUT_ORDER = """
import torch
from turnout._core import Importer
from turnout.integrations.vllm._source import Source

importer = Importer({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True})
source = Source(importer, "model.layers.0.self_attn.o_proj", torch.float16)
source.check_slice((64, 128), rows=[64], columns=())
try:
    source.check_slice((64, 128), rows=(), columns=[128])
except ValueError as error:
    print(error)
"""
OTHER_USERS = """
import sys, vllm
from vllm.engine.arg_utils import EngineArgs

model = EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_model_config()
print("chosen:", model.quantization)
print("imported:", "turnout.integrations.vllm._methods" in sys.modules)
vllm.__version__ = "0.25.1"
try:
    EngineArgs(sys.argv[1], skip_tokenizer_init=True, quantization="turnout").create_engine_config()
except ValueError as error:
    print(error)
"""


def test_other_users_and_other_releases(start, case):
    output, _ = start("-c", OTHER_USERS, case.folder, stdout=subprocess.PIPE).communicate()
    assert "chosen: compressed-tensors" in output
    assert "imported: False" in output
    assert "does not support vLLM 0.25.1" in output
