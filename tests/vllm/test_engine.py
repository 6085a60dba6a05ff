"""Whole models in vLLM, against transformers in float32 on the decoded weights."""

import contextlib
import json
import socket
from subprocess import PIPE

import pytest
import torch
from safetensors.torch import load_file

import engine
from cases import REQUESTS, Case, reference
from producers import PRODUCERS

TOLERANCE = 0.03
COMPILED = {"enforce_eager": False}
TENSOR_PARALLEL = {"tensor_parallel_size": 2}
EXPERT_PARALLEL = TENSOR_PARALLEL | {"enable_expert_parallel": True}
SLEEPING = COMPILED | {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2 << 30}
QWEN2_BY_TRANSFORMERS = (0, 35)
MIXED = {
    "lm_head": "ct-nvfp4",
    "embed_tokens": "ct-w8a16",
    "k_proj": "ct-fp8-row",
    "v_proj": "ct-w4a16-zeros",
}
MLA = {"kv_lora_rank": 512, "num_attention_heads": 4, "num_key_value_heads": 4}


def check(run, case, options=None, **others):
    answer = run(case.job(options, **others))
    error = case.error_of(answer)
    print(f"median error {error:.4f}")
    assert error < TOLERANCE
    return answer


def taken_over(answer):
    """For the layers, whether Turnout routes, and whether its call adds the shared expert."""
    return set(zip(answer["own_router"], answer["own_shared"], strict=True))


@pytest.mark.parametrize("producer", PRODUCERS)
def test_every_producer(run, tmp_path, producer):
    answer = check(run, Case(tmp_path, "qwen3", producer))
    assert (answer["linear"], answer["own_router"]) == (4, [True, True])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8", "w8", "w4"])
def test_quantizing_while_loading(run, tmp_path, format):
    assert check(run, Case(tmp_path, "qwen2", format))["linear"] == 8


@pytest.mark.parametrize(
    ("family", "producer", "has_shared"),
    [
        ("qwen2", "modelopt", True),
        ("mixtral", "ct-w4a16", False),
        ("mixtral", "mlx-3", False),
        ("olmoe", "ct-nvfp4", False),
        ("granite", "w8", False),
        ("gpt-oss", "gpt-oss", False),
        ("gpt-oss", "w8", False),
        ("glm", "modelopt", True),
        ("glm", "mlx-3", True),
    ],
)
def test_families(run, release, tmp_path, family, producer, has_shared):
    has_shared &= family != "qwen2" or release < QWEN2_BY_TRANSFORMERS
    assert taken_over(check(run, Case(tmp_path, family, producer))) == {(True, has_shared)}


@pytest.mark.parametrize(
    ("family", "sizes", "options", "expected"),
    [
        ("glm", {"moe_intermediate_size": 80}, {}, (True, False)),
        ("glm", {}, {"dtype": "float16"}, (True, True)),
        ("deepseek", MLA, {"dtype": "float16"}, (True, False)),
        ("deepseek", MLA | {"n_group": 1, "topk_group": 1}, {}, (True, True)),
    ],
    ids=[
        "a shared expert that misses a tile",
        "GLM in float16",
        "DeepSeek in float16",
        "one group",
    ],
)
def test_shared_experts_and_the_routed_scale(run, tmp_path, family, sizes, options, expected):
    assert taken_over(check(run, Case(tmp_path, family, "ct-nvfp4", **sizes), options)) == {
        expected
    }


def test_vllm_routes_if_it_must_report_the_choices(run, tmp_path, device, release):
    if device == "cpu" and release >= (0, 35):
        pytest.skip("this release cannot report them on the CPU")
    answer = check(run, Case(tmp_path, "qwen2", "modelopt"), {"enable_return_routed_experts": True})
    assert taken_over(answer) == {(False, False)}


def test_mla_reads_its_projection(run, tmp_path):
    case = Case(tmp_path, "deepseek", "ct-nvfp4", **MLA)
    answer = check(run, case)
    assert taken_over(answer) == {(True, True)}
    rows = case.decoded["model.layers.0.self_attn.kv_b_proj.weight"][:2]
    torch.testing.assert_close(torch.tensor(answer["kv_b_proj"][0]), rows, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(
    ("activation", "weights_on_input"),
    [("gelu", False), ("gelu_tanh", True), ("relu2_no_mul", False)],
)
def test_activations_on_unquantized_experts(run, tmp_path, activation, weights_on_input):
    lone = ["relative_error", "lone.router.experts", activation, weights_on_input]
    assert check(run, Case(tmp_path, "qwen3", "modelopt"), lone=lone)["lone"] < 0.01


@pytest.mark.parametrize("activation", ["swigluoai_uninterleave", "gelu"])
def test_biases_and_clamps_on_quantized_experts(run, tmp_path, activation):
    lone = ["relative_error", "lone.experts", activation, False, True]
    assert check(run, Case(tmp_path, "qwen3", "ct-fp8-row"), lone=lone)["lone"] < 0.01


def test_merged_projections_of_different_bits(run, tmp_path):
    special = {"k_proj": "auto-round-8", "v_proj": None}
    assert check(run, Case(tmp_path, "qwen3", "auto-round", special=special))["linear"] == 2


@pytest.mark.parametrize(
    "options", [{}, COMPILED, TENSOR_PARALLEL], ids=["eager", "compiled", "two ranks"]
)
def test_a_quantized_head_and_embeddings_and_mixed_formats(run, tmp_path, device, options):
    if device == "cuda" and options is TENSOR_PARALLEL and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    # vLLM pads this vocabulary, and both ranks have the one head of keys and values.
    sizes = {"special": MIXED, "vocab_size": 248, "num_key_value_heads": 1}
    old, new = (Case(tmp_path / str(s), "qwen3", "ct-nvfp4", s, **sizes) for s in (0, 1))
    answer = check(run, old, options, reload=str(new.folder))
    assert new.error_of(answer["after"]) < TOLERANCE
    assert answer["after"]["addresses"] == answer["addresses"]


@pytest.mark.parametrize("tables", [["embed_tokens"], []], ids=["both packed", "one packed"])
def test_a_head_is_tied_to_the_right_one_of_two_tables(run, tmp_path, tables):
    special = dict.fromkeys([*tables, "embed_tokens_per_layer"], "ct-w8a16")
    sizes = {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 256}
    check(run, Case(tmp_path, "gemma4", "ct-nvfp4", special=special, **sizes))


def test_a_model_may_ask_a_packed_table_for_its_type(run, tmp_path, release):
    """Gemma's factor is the root of this width, which is no integer.

    Its tied head gives logits of about 14, which bfloat16 rounds to sixteenths.
    """
    if release < (0, 35):
        pytest.skip("in this release Gemma keeps its embeddings from plug-ins")
    old, new = (Case(tmp_path / str(s), "gemma", "mlx-3", s, hidden_size=192) for s in (0, 1))
    answer = run(old.job(reload=str(new.folder)))
    assert max(old.error_of(answer), new.error_of(answer["after"])) < 2 * TOLERANCE
    assert answer["table_types"] == answer["after"]["table_types"] == ["torch.bfloat16"]


@pytest.mark.parametrize("producer", ["ct-w4a16", "modelopt", "fp8-blocks", "w8"])
def test_llama4_reorders_q_and_k(run, tmp_path, producer):
    check(run, Case(tmp_path, "llama4", producer))


def test_auto_round_names_modules_as_the_checkpoint_does(run, tmp_path):
    """vLLM drops `language_model` from this model's names."""
    case = Case(tmp_path / "source", "gemma4", "auto-round", special={"o_proj": "auto-round-8"})
    layers = "model.language_model.layers"
    wider = {"bits": 8, "group_size": 64, "sym": True}
    settings = {
        "block_name_to_quantize": layers,
        "extra_config": {f"{layers}.{n}.self_attn.o_proj": wider for n in (0, 1)},
    }

    def renamed(tensors):
        return {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}

    assert case.error_of(run(case.changed(tmp_path, renamed, settings))) < TOLERANCE


def test_stacked_experts_in_transposed_blocks(run, tmp_path, release):
    if release < (0, 35):
        pytest.skip("this release tells the order by the shapes")
    case = Case(tmp_path, "qwen3", "fp8-blocks")
    assert check(run, case, lone=["error_of_transposed_stacks"])["lone"] < 0.01


@pytest.mark.parametrize("cache_dtype", ["fp8", "nvfp4"])
def test_a_quantized_cache_gets_its_scales(run, tmp_path, cache_dtype):
    case = Case(tmp_path, "qwen3", "modelopt")
    assert check(run, case, lone=["loaded_cache_scale", cache_dtype])["lone"] == 0.25


def test_eight_bits(run, tmp_path, device):
    """On a GPU, the layers and the batch are large enough for the planner to take 8 bits."""
    width, length = (256, 16) if device == "cpu" else (1024, 500)
    sizes = {"hidden_size": width, "moe_intermediate_size": width}
    case = Case(tmp_path, "qwen3", "modelopt", num_attention_heads=width // 128, **sizes)
    prompts = torch.randint(2, 256, (8, length), generator=torch.Generator().manual_seed(0))
    requests = [(prompt, 5) for prompt in prompts.tolist()]
    case.expected = reference(tmp_path / "decoded", requests)
    errors = {}
    for bits in (8, 16):
        options = {"max_model_len": length + 12, "max_num_batched_tokens": 8 * (length + 12)}
        options |= {"kv_cache_memory_bytes": 128 << 20}
        options |= {"additional_config": {"turnout": {"activation_bits": bits}}}
        answer = run(case.job(options, requests=requests))
        errors[bits] = case.error_of(answer)
        print(f"median error {errors[bits]:.4f} at {bits} bits")
        assert {one["activation_bits"] for one in answer["numerics"]} == {bits}
    assert errors[8] < case.expected.std() / 4
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert errors[8] != errors[16], "it kept 16 bits"


def test_it_follows_vllms_batch_invariance(start, tmp_path, device, release):
    if device == "cpu" and release >= (0, 35):
        pytest.skip("this release has no batch invariance on the CPU")
    case = Case(tmp_path, "qwen3", "modelopt")
    job = case.job({} if device == "cpu" else {"attention_backend": "FLASH_ATTN"})
    variables = {"VLLM_BATCH_INVARIANT": "1"}
    process = start(engine.__file__, variables=variables, stdin=PIPE, stdout=PIPE)
    answer = json.loads(process.communicate(json.dumps(job))[0])
    assert case.error_of(answer) < TOLERANCE
    assert all(one["batch_invariant"] for one in answer["numerics"])


@pytest.mark.parametrize(
    ("family", "producer", "options", "tied"),
    [
        ("qwen3", "gptq-3", {}, False),
        ("qwen2", "gptq-desc-act", COMPILED, False),
        ("qwen2", "mlx-3", {}, False),
        ("qwen3", "mlx-mxfp4", COMPILED, True),
    ],
)
def test_narrow_and_reordered_codes(run, tmp_path, family, producer, options, tied):
    old, new = (
        Case(tmp_path / str(seed), family, producer, seed, tie_word_embeddings=tied)
        for seed in (0, 1)
    )
    answer = check(run, old, options, reload=str(new.folder))
    assert answer["own_router"] == [True, True]
    assert new.error_of(answer["after"]) < TOLERANCE


def test_float16(run, tmp_path):
    check(run, Case(tmp_path, "qwen3", "ct-w4a16"), {"dtype": "float16"})


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "glm"])
def test_compiled(run, tmp_path, family):
    case = Case(tmp_path, family, "modelopt")
    for _ in ("compiling", "from vLLM's cache"):
        check(run, case, COMPILED)


@pytest.mark.parametrize(
    ("family", "producer", "options", "sizes"),
    [
        ("qwen2", "modelopt", TENSOR_PARALLEL | COMPILED, {"moe_intermediate_size": 160}),
        ("qwen3", "ct-w4a16-zeros", TENSOR_PARALLEL, {"moe_intermediate_size": 256}),
        ("qwen2", "w8", EXPERT_PARALLEL | COMPILED, {"num_experts": 5}),
        ("glm", "ct-nvfp4", TENSOR_PARALLEL, {}),
        ("glm", "ct-nvfp4", EXPERT_PARALLEL, {}),
        ("qwen3", "gptq-3", TENSOR_PARALLEL, {}),
        ("qwen3", "mlx-3", TENSOR_PARALLEL, {}),
        ("qwen3", "modelopt-blocks", {"pipeline_parallel_size": 2}, {}),
    ],
    ids=[
        "widths that miss a tile",
        "zero points",
        "uneven shares of experts",
        "GLM",
        "GLM shares",
        "zeros of 3 bits",
        "MLX",
        "pipeline",
    ],
)
def test_two_ranks(run, release, tmp_path, device, family, producer, options, sizes):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    answer = check(run, Case(tmp_path, family, producer, **sizes), options)
    has_shared = family == "glm" or (family == "qwen2" and release < QWEN2_BY_TRANSFORMERS)
    assert taken_over(answer) == {(True, has_shared)}


@pytest.mark.parametrize(
    ("family", "producer", "sizes"),
    [
        ("qwen2", "modelopt", {}),
        ("qwen3", "w8", {}),
        ("gpt-oss", "gpt-oss", {}),
        ("deepseek", "ct-nvfp4", MLA),
        ("glm", "ct-nvfp4", {}),
    ],
)
def test_reloading_keeps_addresses(run, tmp_path, device, family, producer, sizes):
    old, new = (Case(tmp_path / str(seed), family, producer, seed, **sizes) for seed in (0, 1))
    if device == "cuda":  # The graphs were captured on the old weights, which sleep discards.
        answer = check(run, old, SLEEPING, sleep=2, reload=str(new.folder))
    else:
        answer = check(run, old, reload=str(new.folder))
    assert new.error_of(answer["after"]) < TOLERANCE < new.error_of(answer) / 10
    assert answer["after"]["addresses"] == answer["addresses"] != []


def test_data_parallel_ranks(start, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    case = Case(tmp_path, "glm", "ct-nvfp4")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        common = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(holder.getsockname()[1])}
    job, ranks = case.job({"enable_expert_parallel": True}), []
    with contextlib.ExitStack() as stack:
        for rank, order in (("0", 1), ("1", -1)):  # So that their batches differ.
            variables = common | {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank}
            process = start(engine.__file__, variables=variables, stdin=PIPE, stdout=PIPE)
            ranks.append(stack.enter_context(process))
            print(json.dumps(job | {"requests": REQUESTS[::order]}), file=process.stdin, flush=True)
        first, second = (json.loads(process.stdout.readline()) for process in ranks)
    assert case.error_of(first) < TOLERANCE
    steps = torch.tensor(second["logprobs"]).unflatten(0, (len(REQUESTS), -1))
    assert case.error_of({"logprobs": steps.flip(0).flatten(0, 1).tolist()}) < TOLERANCE


def test_speculation_by_ngrams(run, tmp_path, device, release):
    if device == "cpu" and release >= (0, 34):
        pytest.skip("this release cannot speculate on the CPU")
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    options = {"speculative_config": drafts | {"prompt_lookup_max": 2}}
    check(run, Case(tmp_path, "qwen3", "ct-nvfp4"), options)


def test_reloading_shares_of_experts(run, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    old, new = (Case(tmp_path / str(seed), "qwen2", "ct-nvfp4", seed) for seed in (0, 1))
    answer = check(run, old, EXPERT_PARALLEL, reload=str(new.folder))
    assert new.error_of(answer["after"]) < TOLERANCE


@pytest.mark.parametrize("producer", ["ct-nvfp4", "gptq", "w8"])
def test_loading_needs_room_for_one_layer(run, tmp_path, device, producer):
    if device == "cpu":
        pytest.skip("PyTorch counts only a GPU's memory")
    sizes = {"num_hidden_layers": 4, "num_experts": 32, "max_position_embeddings": 128}
    case = Case(tmp_path, "qwen3", producer, **sizes)
    answer = run(case.job(memory=True))
    assert "error" not in answer, answer["error"]
    stored = load_file(case.folder / "model.safetensors")
    layer = sum(tensor.nbytes for name, tensor in stored.items() if ".layers.0." in name)
    print(f"model {answer['model_bytes']}, peak {answer['peak_bytes']}, one layer {layer}")
    assert layer < answer["model_bytes"] < answer["peak_bytes"] <= answer["model_bytes"] + layer


@pytest.mark.parametrize("family", ["qwen3", "glm"])
def test_loading_over_dummy_weights(run, tmp_path, family):
    case = Case(tmp_path, family, "modelopt")
    answer = run(case.job({"load_format": "dummy"}, reload=str(case.folder)))
    assert case.error_of(answer["after"]) < TOLERANCE


def test_sleep_frees_the_weights(run, tmp_path, device):
    if device == "cpu":
        pytest.skip("only a GPU sleeps")
    case = Case(tmp_path, "qwen3", "modelopt")
    answer = check(run, case, SLEEPING, sleep=1)
    assert answer["outside_pool"] == 0
    assert case.error_of(answer["after"]) < TOLERANCE
