"""A LoRA step's time and peak memory, on packed weights and on transformers' bf16.

The model is a few decoder layers of a real shape, with random weights. It has no head, which would
take the same time in both and hide their difference. The aim is at most 1.3 times bf16's time.
usage: python bench/lora.py [--shape S] [--layers N] [--tokens N] [--checkpointing] [--device D]
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import turnout as tn
from turnout import _core

ATTENTION = {"num_attention_heads": 32, "head_dim": 128}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, **EXPERTS},
    ),
    "llama-8b": (
        "llama",
        {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    ),
}
SEQUENCE = 2048


def random_model(shape: str, layers: int, device: str) -> Any:
    model_type, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=1024, num_hidden_layers=layers, use_cache=False, **ATTENTION | sizes
    )
    torch.manual_seed(0)
    factory: Any = transformers.AutoModel
    with torch.device(device):
        model = factory.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    # Were the embeddings small beside the attention's output, all tokens would go to a few experts.
    model.embed_tokens.weight.normal_()
    return model


def pack(model: Any, experts: str, others: str) -> Any:
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear:
            model.set_submodule(name, tn.torch.Linear(tn.quantize(module.weight, others)))
        elif hasattr(module, "experts"):
            stacks = (module.experts.gate_up_proj, module.experts.down_proj)
            first, down = (tn.quantize(stack, experts) for stack in stacks)
            layer = tn.MoE(module.gate.weight, first, down, model.config.num_experts_per_tok)
            model.set_submodule(name, tn.torch.MoE(layer))
    return model


def seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """The median, after two runs that compile and allocate."""
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def measure(name: str, model: Any, args: argparse.Namespace) -> float:
    """Prints a row. What Turnout allocated itself is not in PyTorch's peak, so that is added."""
    linear = {
        n.rpartition(".")[2] for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)
    }
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=sorted(linear))).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    length = min(args.tokens, SEQUENCE)
    tokens = torch.randint(1024, (args.tokens // length, length), device=args.device)
    target = torch.randn(*tokens.shape, model.config.hidden_size, device=args.device).bfloat16()

    def step() -> None:
        torch.nn.functional.mse_loss(model(tokens).last_hidden_state, target).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()
    weights = sum(one.nbytes for one in (*model.parameters(), *model.buffers()))
    if args.device != "cpu":
        torch.cuda.reset_peak_memory_stats(args.device)
        before = torch.cuda.memory_allocated(args.device)
    elapsed = seconds(step, args.device, args.repeats)
    row = f"{name:8} {elapsed * 1e3:9.1f} ms   weights {weights / 1e9:6.2f} GB"
    if args.device != "cpu":
        peak = weights + torch.cuda.max_memory_allocated(args.device) - before
        row += f"   peak {peak / 1e9:6.2f} GB"
    print(row, flush=True)
    return elapsed


def decoding_speed(format: str, args: argparse.Namespace) -> None:
    """Of the decoder that `backward` uses, by the bytes that it reads and writes."""
    rows = 4096 if args.device == "cpu" else 65536
    dense = torch.randn(rows, 2048, device=args.device, dtype=torch.bfloat16)
    weight, out = tn.quantize(dense, format), torch.empty_like(dense)

    def rate(work: Callable[[], object], size: int) -> float:
        return 10 * size / seconds(lambda: [work() for _ in range(10)], args.device, 3) / 1e9

    decoding = rate(
        lambda: _core.decode_columns(dense, weight, 0, 2048, out=out), weight.nbytes + out.nbytes
    )
    copying = rate(lambda: out.copy_(dense), 2 * out.nbytes)
    print(f"decoding {format}: {decoding:.0f} GB/s; a copy: {copying:.0f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--experts", default="nvfp4", help="their format")
    parser.add_argument("--others", default="w8", help="that of the other projections")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", default="cuda:0")
    args = parser.parse_args()

    theirs = measure("bf16", random_model(args.shape, args.layers, args.device), args)
    packed = pack(random_model(args.shape, args.layers, args.device), args.experts, args.others)
    print(f"ratio    {measure('turnout', packed, args) / theirs:9.2f}")
    for format in sorted({args.experts, args.others}):
        decoding_speed(format, args)


if __name__ == "__main__":
    main()
