"""One of vLLM's layers with no model around it, for options that no small family has."""

from unittest import mock

import torch
from torch.nn import functional

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 128, 96, 9
CLAMP = {"swiglu_limit": 1.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0}
FUNCTIONS = {
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swigluoai_uninterleave": lambda gate, up: (
        (up.clamp(-1, 1) + 1) * gate.clamp(max=1) * torch.sigmoid(1.5 * gate.clamp(max=1))
    ),
    "relu2_no_mul": lambda first, _: first.relu() ** 2,
}


def build(worker, hidden, width, **options):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import fused_moe
    from vllm.platforms import current_platform

    config, block = worker.vllm_config, torch.nn.Module()
    factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    options |= {"params_dtype": torch.bfloat16, "quant_config": config.quant_config}
    # vLLM allows experts with no gate only on the platforms where its own kernels have them.
    allow_no_gate = mock.patch.object(current_platform, "is_xpu", return_value=True)
    with set_current_vllm_config(config), worker.device, allow_no_gate:
        block.experts = factory(EXPERTS, 1, hidden, width, **options)
    return block.experts.routed_experts


def error_of(worker, layer, x, weights, ids, expected):
    layer.quant_method.process_weights_after_loading(layer)
    inputs = (x.bfloat16(), weights, ids[:, None].int())
    found = layer.forward_modular(*(tensor.to(worker.device) for tensor in inputs)).cpu()
    return float((found - expected).norm() / expected.norm())


def error_of_transposed_stacks(worker):
    """[experts, K, N] with FP8's scales in the same order, as Qwen3-VL is published."""
    hidden, width, generator = 512, 256, torch.Generator().manual_seed(0)
    layer = build(worker, hidden, width, prefix="lone.experts", is_fused_checkpoint_transposed=True)

    def stack(name, inputs, outputs):
        codes = torch.randn(EXPERTS, inputs, outputs, generator=generator).to(torch.float8_e4m3fn)
        scales = torch.rand(EXPERTS, inputs // 128, outputs // 128, generator=generator) / 8
        assert list(layer.load_weights([(name, codes), (f"{name}_scale_inv", scales)]))
        return codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)

    first, down = stack("gate_up_proj", hidden, 2 * width), stack("down_proj", width, hidden)
    x = torch.randn(TOKENS, hidden, generator=generator).bfloat16().float()
    ids = torch.arange(TOKENS) % EXPERTS
    gate, up = torch.einsum("tk,tkn->tn", x, first[ids]).chunk(2, 1)
    expected = torch.einsum("tk,tkn->tn", functional.silu(gate) * up, down[ids])
    return error_of(worker, layer, x, torch.ones(TOKENS, 1), ids, expected)


def relative_error(worker, prefix, activation, weights_on_input, with_biases=False):
    """The checkpoint's config must leave `prefix` in floats, or give it FP8 with a scale a row."""
    layer = build(
        worker,
        HIDDEN,
        WIDTH,
        prefix=prefix,
        activation=activation,
        apply_router_weight_on_input=weights_on_input,
        has_bias=with_biases,
        ckpt_names=("gate_proj", "down_proj", None if "no_mul" in activation else "up_proj"),
        **(CLAMP if "oai" in activation else {}),
    )
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).bfloat16().float()

    def load(name, shard, stack):
        param = getattr(layer, name)
        for expert, tensor in enumerate(stack):
            param.weight_loader(param, tensor, name, shard, expert)

    def projection(shard, rows, columns):
        """Loads one, and gives the function that applies each token's expert."""
        name, codes = "w2" if shard == "w2" else "w13", normal(EXPERTS, rows, columns)
        codes, bias = codes.to(torch.float8_e4m3fn), normal(EXPERTS, rows) * with_biases
        if shard != "w3" or layer.activation.is_gated:
            is_quantized = hasattr(layer, f"{name}_weight_scale")
            load(f"{name}_weight", shard, codes if is_quantized else codes.float() / 8)
            if is_quantized:
                load(f"{name}_weight_scale", shard, torch.full((EXPERTS, rows, 1), 1 / 8))
            if with_biases:
                load(f"{name}_bias", shard, bias)
        return lambda x: torch.einsum("tk,tnk->tn", x, codes.float()[ids] / 8) + bias[ids]

    x, weights, ids = normal(TOKENS, HIDDEN), normal(TOKENS, 1), torch.arange(TOKENS) % EXPERTS
    gate, up = (projection(shard, WIDTH, HIDDEN) for shard in ("w1", "w3"))
    down = projection("w2", HIDDEN, WIDTH)
    before, after = (weights, 1) if weights_on_input else (1, weights)
    expected = down(FUNCTIONS[activation](gate(x * before), up(x * before))) * after
    return error_of(worker, layer, x, weights, ids, expected)


def own_experts(worker):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    own = type("OwnExperts", (RoutedExperts,), {})
    build(worker, HIDDEN, WIDTH, prefix="lone.experts", routed_experts_cls=own)


def loaded_cache_scale(worker, cache_dtype):
    """The scale that attention uses for its keys, if the checkpoint has one of 0.25."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.attention.attention import _init_kv_cache_quant

    layer = object.__new__(Attention)  # The CPU has no back end for these caches.
    torch.nn.Module.__init__(layer)
    layer.kv_cache_dtype, layer.calculate_kv_scales = cache_dtype, False
    _init_kv_cache_quant(layer, worker.vllm_config.quant_config, "lone.attn")
    for param in (layer.k_scale, layer.v_scale):
        param.weight_loader(param, torch.tensor(0.25))
    layer.quant_method.process_weights_after_loading(layer)
    return float(layer._k_scale)
