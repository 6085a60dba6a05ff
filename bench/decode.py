"""Decoding at batch 1 on a model of Qwen3-30B-A3B's size, in NVFP4 and in transformers' bf16.

The weights are random. FOLDER gets an NVFP4 checkpoint of 18 GB, and bf16 needs 62 GB on the GPU.
usage: python bench/decode.py FOLDER [--layers N] [--device D] [--modes MODE...] [--only MODEL]
                              [--cpu-experts] [--activation-bits 8]
"""

import argparse
import gc
import json
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import turnout as tn
from turnout import hf
from turnout.torch import MoE

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
PROMPT_TOKENS = 128
CACHE_TOKENS = 256
STEPS = 32


def random_nvfp4(
    modules: list[str], rows: int, columns: int, device: str
) -> dict[str, torch.Tensor]:
    size = (len(modules), rows, columns // 2)
    codes = torch.randint(256, size, dtype=torch.uint8, device=device).cpu()
    scales = torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
    stored = {}
    for module, own in zip(modules, codes, strict=True):
        stored[f"{module}.weight"] = own
        stored[f"{module}.weight_scale"] = scales.clone()
        stored[f"{module}.weight_scale_2"] = torch.tensor(0.007)
    return stored


def random_stored(name: str, shape: torch.Size, device: str) -> dict[str, torch.Tensor]:
    """The tensors that a ModelOpt checkpoint has for one of transformers' parameters."""
    if len(shape) == 3:
        stem, _, last = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        modules = [f"{stem}.{expert}.{part}" for expert in range(shape[0]) for part in parts]
        return random_nvfp4(modules, shape[1] // len(parts), shape[2], device)
    if name.endswith("proj.weight"):
        return random_nvfp4([name.removesuffix(".weight")], shape[0], shape[1], device)
    values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape, device=device) * 0.02
    return {name: values.bfloat16().cpu()}


def bf16_model(config: Any) -> Any:
    factory: Any = transformers.AutoModelForCausalLM
    return factory.from_config(config, dtype=torch.bfloat16).eval()


def write_checkpoint(folder: Path, config: Any, device: str) -> None:
    with torch.device("meta"):
        shapes = bf16_model(config).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for number, (name, tensor) in enumerate(shapes.items()):
        stored = random_stored(name, tensor.shape, device)
        save_file(stored, folder / f"{number}.safetensors")
        files |= dict.fromkeys(stored, f"{number}.safetensors")
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    quantization = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | quantization))


def stepper(model: Any, mode: str) -> Callable[[], object]:
    """One decoding step after a prompt, with a static cache."""
    cache = transformers.StaticCache(model.config, CACHE_TOKENS)
    prompt = torch.arange(PROMPT_TOKENS, device=model.device)[None]
    token = model(prompt, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
    position = torch.full_like(token, PROMPT_TOKENS)

    def forward() -> None:
        logits = model(token, position_ids=position, past_key_values=cache).logits
        # Random weights soon repeat a token, whose experts would then stay in a cache.
        token.copy_((logits.argmax(-1) + position) % logits.shape[-1])
        position.add_(1)

    step = torch.compile(forward, fullgraph=True) if mode == "compile" else forward
    step()
    if mode == "eager" or model.device.type != "cuda":
        return step
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # The graph holds only the addresses of these.
    vars(graph)["tensors"] = (cache, token, position)
    return graph.replay


def report(label: str, model: Any, modes: list[str]) -> None:
    def finish() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for mode in modes:
        try:
            step = stepper(model, mode)
        except RuntimeError as error:
            print(f"{label}, {mode}: {str(error).splitlines()[0]}", flush=True)
            continue
        start = finish()
        for _ in range(STEPS):
            step()
        print(f"{label}, {mode}: {STEPS / (finish() - start):.1f} tokens/s", flush=True)
        torch.compiler.reset()


def host_bandwidth() -> float:
    """Bytes a second, as Turnout's bf16 linear reads 1 GB."""
    layout = tn.WeightLayout("bf16", (65536, 8192))
    weight = layout.view(torch.ones(layout.nbytes, dtype=torch.uint8))
    x = torch.ones(1, 8192, dtype=torch.bfloat16)
    return layout.nbytes / min(timeit.repeat(lambda: tn.linear(x, weight), number=1, repeat=5))


def report_bound(model: Any) -> None:
    blocks = [one for one in model.modules() if isinstance(one, MoE)]
    share = model.config.num_experts_per_tok / model.config.num_experts
    read = share * sum(buffer.nbytes for block in blocks for buffer in block.buffers())
    bandwidth = host_bandwidth()
    print(f"the host reads {bandwidth / 1e9:.0f} GB/s: at most {bandwidth / read:.1f} tokens/s")


def report_nvfp4(config: Any, args: argparse.Namespace) -> None:
    if not (args.folder / "config.json").exists():
        write_checkpoint(args.folder, config, args.device)
    on_gpu = args.device != "cpu"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    method = hf.TurnoutConfig(cpu_experts=args.cpu_experts, activation_bits=args.activation_bits)
    start = time.perf_counter()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        args.folder, quantization_config=method, device_map=args.device, dtype=torch.bfloat16
    )
    seconds = time.perf_counter() - start
    if model.config.num_hidden_layers != config.num_hidden_layers:
        raise SystemExit(f"{args.folder} has {model.config.num_hidden_layers} layers")
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.2f} GB while loading" if on_gpu else ""
    print(f"nvfp4: {model.get_memory_footprint() / 1e9:.2f} GB in {seconds:.2f} s{peak}")
    report("nvfp4", model, ["eager"] if args.cpu_experts else args.modes)
    if args.cpu_experts:
        report_bound(model)


def report_bf16(config: Any, device: str, modes: list[str]) -> None:
    with torch.device(device):
        model = bf16_model(config)
    print(f"bf16: {model.get_memory_footprint() / 1e9:.2f} GB")
    for experts in ("grouped_mm", "batched_mm"):
        model.set_experts_implementation(experts)
        report(f"bf16 {experts}", model, modes)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="written unless it has a config.json")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--device", default="cuda")
    modes = ["eager", "graph", "compile"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--only", choices=["nvfp4", "bf16"])
    parser.add_argument("--cpu-experts", action="store_true", help="for nvfp4, which is then eager")
    parser.add_argument("--activation-bits", type=int, choices=[8, 16], default=16)
    args = parser.parse_args()
    config = transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=args.layers, **SIZES)
    if args.only != "bf16":
        report_nvfp4(config, args)
        gc.collect()
    if args.only != "nvfp4":
        report_bf16(config, args.device, args.modes)


if __name__ == "__main__":
    main()
