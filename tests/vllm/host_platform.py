"""Lets vLLM's CUDA wheel run on the CPU, by doing the work of its missing C++ in PyTorch."""

import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

import host_runner

# Nothing reads these kernels' results. The last two serve only a warm-up with random sampling.
UNUSED = (
    "init_cpu_memory_env",
    "gelu_tanh_and_mul",
    "silu_and_mul",
    "get_scheduler_metadata",
    "sample_recovered_tokens_kernel_impl",
    "rejection_random_sample_kernel_impl",
)


class HostPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        """The wheel has none for the CPU."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # Newer releases want it on x86.
            super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):  # It tries every sampler.
            vllm_config.kernel_config.enable_jit_warmup = False


def find_slots(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff().long())
    places = positions[: len(requests)]
    blocks = block_table[requests, places // block_size]
    slots[: len(requests)] = blocks * block_size + places % block_size


def attend(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
    """One token at a time, over a cache that is read as [slots, heads, key and value]."""
    if (batch := attn_metadata) is None:
        return output
    _, heads, block_size, width = kv_cache.shape
    cache, tokens = kv_cache.view(-1, heads, width), batch.num_actual_tokens
    cache[batch.slot_mapping[:tokens]] = torch.cat([key, value], -1)[:tokens]
    for token, request in enumerate(torch.repeat_interleave(batch.query_start_loc.diff().long())):
        end = int(batch.seq_lens[request] - batch.query_start_loc[request + 1]) + token + 1
        seen = torch.arange(
            max(0, end - self.sliding_window) if self.sliding_window > 0 else 0, end
        )
        slots = batch.block_table[request, seen // block_size] * block_size + seen % block_size
        past = cache[slots].float().repeat_interleave(query.shape[1] // heads, 1)
        keys, values = past.chunk(2, -1)
        scores = torch.einsum("hd,shd->sh", query[token].float(), keys) * self.scale
        sinks = [] if self.sinks is None else [self.sinks[None].float()]
        shares = torch.cat([scores, *sinks]).softmax(0)[: len(seen)]
        output[token] = torch.einsum("sh,shd->hd", shares, values)
    return output


def softmax_top_k(topk_weights, topk_ids, _indices, gating_output, renormalize, *_, **__):
    chosen = torch.topk(torch.softmax(gating_output, -1, torch.float32), topk_ids.shape[-1])
    topk_ids[:], topk_weights[:] = chosen.indices, chosen.values
    if renormalize:
        topk_weights /= chosen.values.sum(-1, keepdim=True)


def accept_drafts(output, ends, drafts, choices, bonuses, *_):
    """Up to the first that the model would not choose."""
    for row, start, end, bonus in zip(output, [0, *ends], ends, bonuses, strict=False):
        count = int((drafts[start:end] == choices[start:end]).cumprod(0).sum())
        row[: count + 1] = torch.cat([choices[start:end], bonus.view(1)])[: count + 1]


def all_gatherv(group, tensors, dim, sizes):
    def gathered(tensor):
        parts = [None] * group.world_size
        torch.distributed.all_gather_object(parts, tensor.clone(), group.cpu_group)
        return torch.cat(parts, dim)

    return list(map(gathered, tensors))


def reduce_scatterv(group, tensor, dim, sizes):
    return group.all_reduce(tensor.clone()).split(sizes, dim)[group.rank_in_group]


def install():
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv

    native = torch.ops._C
    native.compute_slot_mapping_kernel_impl = find_slots
    native.rejection_greedy_sample_kernel_impl = accept_drafts
    for name in UNUSED:
        setattr(native, name, lambda *_: None)
    _custom_ops.topk_softmax = softmax_top_k
    if find_spec("vllm._cpu_ops"):
        from vllm import _cpu_ops

        host_runner.install(_cpu_ops)
    else:
        from vllm.v1.sample import rejection_sampler

        rejection_sampler.apply_sampling_constraints = lambda logits, *_: logits

    if os.environ.get("VLLM_BATCH_INVARIANT"):  # vLLM's own kernels for it are Triton's.
        from vllm.v1.worker import gpu_worker

        package = "determinism" if find_spec("vllm.model_executor.determinism") else "layers"
        module = import_module(f"vllm.model_executor.{package}.batch_invariant")
        module.init_batch_invariance = gpu_worker.init_batch_invariance = lambda: None

    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    CPUAttentionBackendImpl.forward = attend
    CPUAttentionBackendImpl.do_kv_cache_update = lambda *_: None
