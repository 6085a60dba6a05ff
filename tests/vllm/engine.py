"""Runs in vLLM's environment: `engine.py` reads jobs as JSON lines, and answers each with one.

A job has a `folder`, the `options` of vllm.LLM, `requests` of a prompt and a token to repeat after
it, and perhaps a level to `sleep` at, a folder to `reload`, a function of lone_layer.py with its
arguments as `lone`, or `memory` to have its loading watched.
"""

import contextlib
import gc
import json
import os
import sys
import traceback
from unittest import mock

import torch

STEPS = 4


class Probe:
    """vLLM mixes this into its workers."""

    def turnout_lone(self, function, *arguments):
        import lone_layer

        return getattr(lone_layer, function)(self, *arguments)

    def turnout_pooled(self, tensor):
        """Whether sleep frees it."""
        if not self.model_config.enable_sleep_mode:
            return False
        from vllm.device_allocator.cumem import CuMemAllocator

        blocks = CuMemAllocator.get_instance().pointer_to_data.items()
        return any(0 <= tensor.data_ptr() - start < block.handle[1] for start, block in blocks)

    def turnout_state(self):
        from vllm.model_executor.layers.quantization.utils import quant_utils

        model = self.model_runner.get_model()
        methods = {
            n: m.quant_method for n, m in model.named_modules() if hasattr(m, "quant_method")
        }
        kinds = {name: type(method).__name__ for name, method in methods.items()}
        experts = [methods[name] for name in kinds if kinds[name] == "TurnoutMoEMethod"]
        packed = [
            p for name, p in model.named_parameters() if name.endswith(("_packed", ".packed"))
        ]
        read_by_mla = [
            quant_utils.get_and_maybe_dequant_weights(module, module.params_dtype)[:2].tolist()
            for name, module in model.named_modules()
            if name.endswith("0.self_attn.kv_b_proj")
        ]
        return {
            "linear": list(kinds.values()).count("TurnoutLinearMethod"),
            "own_router": [method.is_monolithic for method in experts],
            "own_shared": [method.native.shared is not None for method in experts],
            "numerics": [
                *(method.native._numerics for method in experts),
                *(m._product._numerics for m in methods.values() if hasattr(m, "_product")),
                self.vllm_config.additional_config.get("turnout_numerics"),
            ],
            "addresses": [p.data_ptr() for p in packed if p.numel()],
            "outside_pool": sum(p.numel() for p in packed if not self.turnout_pooled(p)),
            "kv_b_proj": read_by_mla,
            "table_types": [
                str(getattr(model.get_submodule(name).weight, "dtype", None))
                for name in kinds
                if kinds[name] == "TurnoutEmbeddingMethod"
            ],
        }


def log_probabilities(llm, requests):
    from vllm import SamplingParams

    vocabulary = llm.model_config.get_vocab_size()
    settings = {"max_tokens": STEPS, "logprobs": vocabulary, "temperature": 0, "ignore_eos": True}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in requests],
        [SamplingParams(allowed_token_ids=[token], **settings) for _, token in requests],
        use_tqdm=False,
    )
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    return [[step[token].logprob for token in range(vocabulary)] for step in steps]


def observe(llm, requests):
    return {"logprobs": log_probabilities(llm, requests), **llm.collective_rpc("turnout_state")[0]}


def start(folder, options):
    import vllm

    defaults = {
        "quantization": "turnout",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 128,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 8,
        "max_logprobs": 256,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 32 << 20,
        "gpu_memory_utilization": 0.02,
        "worker_extension_cls": "engine.Probe",
    }
    return vllm.LLM(folder, **defaults | options)


@contextlib.contextmanager
def watching_memory(figures):
    """Notes the bytes that PyTorch holds on the GPU for the model, and the most while it loads."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model = BaseModelLoader.load_model

    def requested(when):
        # A block may be 1 MiB larger than its tensor, which is much of a small model's layer.
        return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]

    def watched(*arguments, **options):
        gc.collect()  # An earlier engine's memory.
        torch.cuda.reset_peak_memory_stats()
        before = requested("current")
        model = load_model(*arguments, **options)
        figures["model_bytes"] = requested("current") - before
        figures["peak_bytes"] = requested("peak") - before
        return model

    with mock.patch.object(BaseModelLoader, "load_model", watched):
        yield


def run(llm, requests, sleep=None, reload=None, lone=None):
    answer = observe(llm, requests)
    if lone:
        (answer["lone"],) = llm.collective_rpc("turnout_lone", args=tuple(lone))
    if sleep:
        llm.sleep(sleep)
        llm.wake_up()
    if reload:
        if llm.llm_engine.vllm_config.load_config.load_format == "dummy":
            llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
    if sleep or reload:
        answer["after"] = observe(llm, requests)
    return answer


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout.
    for job in map(json.loads, sys.stdin):
        llm = None
        try:
            memory = {}
            with watching_memory(memory) if job.pop("memory", False) else contextlib.nullcontext():
                llm = start(job.pop("folder"), job.pop("options"))
            answer = run(llm, **job) | memory
        except Exception as error:
            traceback.print_exc()
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
            torch.compiler.reset()
        else:  # A dense model's groups of ranks would not do for the next, which has experts.
            from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

            destroy_model_parallel()
            destroy_distributed_environment()


if __name__ == "__main__":
    main()
