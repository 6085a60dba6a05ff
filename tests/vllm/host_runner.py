"""The C++ of the CPU runner that newer releases have, for greedy sampling with no drafts.

`states` gives each request of a batch its row in the runner's tables, and `starts` its first token.
"""

import torch


def spans(states, starts):
    return zip(states.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


def gather_block_table_cpu(table, out, states, *_):
    out[: len(states)] = table[states]


def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, _enabled, pad):
    slots.fill_(pad)
    for state, start, end in spans(states, starts):
        places = positions[start:end]
        slots[start:end] = table[state, places // block_size] * block_size + places % block_size


def prepare_prefill_inputs_cpu(inputs, _next, states, starts, tokens, prompt_lengths, computed):
    for state, start, end in spans(states, starts):
        if computed[state] < prompt_lengths[state]:
            inputs[start:end] = tokens[state, computed[state] :][: end - start]


def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for request, (state, start, end) in enumerate(spans(states, starts)):
        positions[start:end] = torch.arange(end - start) + computed[state]
        lengths[request] = computed[state] + end - start


def combine_sampled_and_draft_tokens_cpu(inputs, states, last, starts, lengths, prompt_lengths, *_):
    for request, (state, _start, end) in enumerate(spans(states, starts)):
        if lengths[request] > prompt_lengths[state]:
            inputs[end - 1] = last[state]
    return starts[1 : len(states) + 1].long() - 1


def post_update_cpu(
    states, computed, last, _bins, sampled, counts, _rejected, starts, tokens, ends
):
    for request, state in enumerate(states.tolist()):
        if state >= 0 and counts[request]:
            last[state] = tokens[state, ends[state]] = sampled[request, 0]
            ends[state] += 1
        if state >= 0 and starts is not None:
            computed[state] += starts[request + 1] - starts[request]


def apply_logit_bias_cpu(logits, states, _positions, allowed_counts, allowed, *_):
    for row, state in zip(logits, states.tolist(), strict=True):
        if allowed_counts[state]:
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed[state, : allowed_counts[state]]] = False
            row[banned] = -torch.inf


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def install(ops):
    vars(ops).update({name: value for name, value in globals().items() if name.endswith("_cpu")})
