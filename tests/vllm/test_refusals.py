"""What the plug-in cannot run fails at start-up, by name."""

import subprocess

import pytest
from safetensors.torch import load_file

from cases import Case
from models import read_config, write_model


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
    tensors, config = load_file(case.folder / "model.safetensors"), read_config(case.folder)
    if dropped:
        del tensors[f"model.layers.{dropped}"]
    config["quantization_config"] |= settings
    write_model(tmp_path, tensors, config)
    assert words in run(case.job() | {"folder": str(tmp_path)})["error"]


def test_a_column_order_that_the_config_denies(run, tmp_path):
    case = Case(tmp_path / "source", "qwen3", "gptq-desc-act")
    tensors, config = load_file(case.folder / "model.safetensors"), read_config(case.folder)
    config["quantization_config"]["desc_act"] = False
    write_model(tmp_path, tensors, config)
    assert "g_idx that reorders columns" in run(case.job() | {"folder": str(tmp_path)})["error"]


def test_a_column_order_cannot_be_cut(start):
    output, _ = start("-c", CUT_ORDER, stdout=subprocess.PIPE).communicate()
    assert "desc_act spreads each group" in output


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
