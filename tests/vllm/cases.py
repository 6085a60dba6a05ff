"""Small checkpoints, and what transformers computes from their decoded weights."""

import re

import torch
import transformers
from safetensors.torch import load_file

import producers
import turnout as tn
from engine import STEPS
from models import FAMILIES, SIZES, read_config, write_model
from producers import KFirst, Mlx, order_for, pack_gpt_oss
from support import random

PRODUCERS = producers.PRODUCERS | {
    "auto-round-8": KFirst("gptq_v2", bits=8, group=64, packing_format="auto_round"),
    "gptq-3": KFirst("gptq", bits=3, group=32, symmetric=False),
    "gptq-desc-act": KFirst("gptq", group=32, desc_act=True),
    "mlx-3": Mlx(bits=3, group_size=32),
    "mlx-mxfp4": Mlx(bits=4, group_size=32, mode="mxfp4"),
}
REQUESTS = [
    ([(7 * i * i + length) % 30 + 2 for i in range(length)], length % 29 + 2)
    for length in (1, 2, 5, 9, 17, 33, 70)
]
PROJECTION = re.compile(r"(_proj|_mqa|\.w[123]|put_linear)\.weight$")
# Published configs have these, and transformers does without them.
READ_BY_VLLM = {
    "glm": {"head_dim": 128},
    "deepseek": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
# Llama-4 without experts, since those are stacked.
OTHER_FAMILIES = {
    "llama4": (
        "llama4_text",
        {"interleave_moe_layer_step": 4, "intermediate_size_mlp": 128, "num_local_experts": 6},
    ),
    "gemma": ("gemma", {"head_dim": 128}),
    "gemma4": (
        "gemma4_text",
        {"head_dim": 128, "global_head_dim": 128, "hidden_size_per_layer_input": 0},
    ),
}
KEPT = ["lm_head", "*.gate", "*.shared_expert_gate", "*.router"]
MLX_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
MLX_ROUTER = Mlx(bits=8, group_size=64)


def save_floats(folder, family, seed, sizes):
    """Norms near one give logits of about one, so that a wrong layer shows."""
    model_type, settings = (FAMILIES | OTHER_FAMILIES)[family]
    settings = SIZES | {"vocab_size": 256} | settings | READ_BY_VLLM.get(family, {})
    config = transformers.AutoConfig.for_model(model_type, **settings | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for number, (name, tensor) in enumerate(model.state_dict().items(), 1000 * seed):
        deviation = 4 if name.endswith("gate_up_proj_bias") else 1 / 16
        deviation *= 8 if "embed" in name else 1
        tensor.copy_(random(*tensor.shape, seed=number) * deviation + ("norm" in name))
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), read_config(folder)


def quantization_config(producer):
    if producer == "gpt-oss":
        return {"quant_method": "mxfp4"}
    config = PRODUCERS[producer].config()
    if "quant_method" not in config:  # MLX, whose routers are wider.
        return config | {f"model.layers.{n}.mlp.gate": MLX_ROUTER.config() for n in (0, 1)}
    if config["quant_method"] == "compressed-tensors":
        kept = ["lm_head", r"re:.*\.(shared_expert_)?gate$", r"re:.*\.per_layer_"]
        return config | {"ignore": kept}
    return config | {"ignore": KEPT} if config["quant_method"] == "modelopt" else config


def mixed_config(producer, special):
    """`special` gives some modules, by the ends of their names, another producer or None."""
    config = quantization_config(producer)
    if config["quant_method"] == "auto-round":
        entries = {
            f".*{end}": PRODUCERS[other].config() if other else {"bits": 16}
            for end, other in special.items()
        }
        keys = ("bits", "group_size", "sym")
        extra = {name: {k: e[k] for k in keys if k in e} for name, e in entries.items()}
        return config | {"extra_config": extra}
    config["ignore"] = [name for name in config["ignore"] if name not in special]
    config["format"] = "mixed-precision"
    config["config_groups"]["group_0"]["format"] = PRODUCERS[producer].storage
    for end, other in special.items():
        if other is None:
            config["ignore"].append(f"re:.*{end}$")
            continue
        group = PRODUCERS[other].config()["config_groups"]["group_0"]
        targets = ["Embedding" if end == "embed_tokens" else f"re:.*{end}$"]
        config["config_groups"][end] = group | {
            "targets": targets,
            "format": PRODUCERS[other].storage,
        }
    return config


def stored_and_decoded(producer, name, tensor, is_special=False):
    if producer == "gpt-oss":
        return pack_gpt_oss(name, tensor) or ({name: tensor}, tensor)
    if producer is not None and name.endswith("_proj"):  # gpt-oss's stacks, in floats.
        values = torch.from_dlpack(tn.quantize(tensor.mT.contiguous(), producer).dequantize())
        return {name: tensor}, values.mT
    packer = PRODUCERS.get(producer)
    if isinstance(packer, Mlx):  # It packs every matrix.
        is_special = tensor.dim() == 2
        packer = MLX_ROUTER if name.endswith("mlp.gate.weight") else packer
    if producer is None or not (is_special or PROJECTION.search(name)):
        return {name: tensor}, tensor
    if packer is not None:
        order = [order_for(name, tensor)] if producer.endswith("desc-act") else []
        parts, values = packer.pack(tensor, *order)
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values
    # A format, which the engine encodes. Granite stacks its experts, and merges gate and up.
    matrices = tensor.view(-1, tensor.shape[-2] // (1 + ("input_linear" in name)), tensor.shape[-1])
    values = torch.from_dlpack(tn.quantize(matrices, producer).dequantize())
    return {name: tensor}, values.view(tensor.shape)


def stacked_as_in_mlx(tensors):
    stacks = {}
    for name in [name for name in tensors if ".experts.0." in name]:
        count = sum(re.sub(r"experts\.\d+", "experts.0", other) == name for other in tensors)
        parts = [tensors.pop(name.replace("experts.0", f"experts.{e}")) for e in range(count)]
        own = re.sub(r"\bw[123]\b", lambda match: MLX_NAMES[match[0]], name)
        stacks[own.replace("experts.0", "switch_mlp")] = torch.stack(parts)
    return tensors | stacks


class Case:
    """`producer` is one of PRODUCERS, "gpt-oss", or a format to quantize to while loading.

    `special` is as for `mixed_config`.
    """

    def __init__(self, folder, family, producer, seed=0, special=None, **sizes):
        floats, config = save_floats(folder / "decoded", family, seed, sizes)
        stored, self.decoded = {}, {}
        for number, (name, tensor) in enumerate(floats.items()):
            # Matrices that vLLM merges get different global scales.
            scale = [0.5, 1, 0.7][number % 3] if PROJECTION.search(name) else 1
            end = name.split(".")[-2]
            own = (special or {}).get(end, producer), name, tensor * scale, end in (special or {})
            parts, self.decoded[name] = stored_and_decoded(*own)
            stored |= parts
        if isinstance(PRODUCERS.get(producer), Mlx):
            stored = stacked_as_in_mlx(stored)
        write_model(folder / "decoded", self.decoded, config)
        self.options = {}
        if special:
            config |= {"quantization_config": mixed_config(producer, special)}
        elif producer in (*PRODUCERS, "gpt-oss"):
            config |= {"quantization_config": quantization_config(producer)}
        else:
            self.options = {"additional_config": {"turnout": {"quantize": producer}}}
        self.folder = write_model(folder / "stored", stored, config)
        self.expected = reference(folder / "decoded")

    def changed(self, folder, change, settings=None):
        """A job for a copy of the checkpoint, whose tensors `change` gives from the old ones."""
        config = read_config(self.folder)
        config["quantization_config"] |= settings or {}
        write_model(folder, change(load_file(self.folder / "model.safetensors")), config)
        return self.job() | {"folder": str(folder)}

    def job(self, options=None, **others):
        options = self.options | (options or {})
        return {"folder": str(self.folder), "options": options, "requests": REQUESTS, **others}

    def error_of(self, answer):
        assert "error" not in answer, answer["error"]
        return float((torch.tensor(answer["logprobs"]) - self.expected).abs().median())


@torch.no_grad()
def reference(folder, requests=REQUESTS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = [torch.tensor([prompt + [token] * (STEPS - 1)]) for prompt, token in requests]
    return torch.cat([model(text).logits[0, -STEPS:] for text in texts]).log_softmax(-1)
