"""Perplexity, and the KL divergence between two models' predictions."""

from pydoc_data.topics import topics
from typing import Any

import torch

_WINDOW = 512


def default_text() -> str:
    """Python's language reference, which comes with Python."""
    return "\n".join(topics[key] for key in sorted(topics))


def windows_of(tokenizer: Any, text: str, most_tokens: int, config: Any) -> torch.Tensor:
    """Runs of tokens [windows, length], spread over the whole text, that fit a model's context."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    context = getattr(config, "max_position_embeddings", None) or 0
    length = min(context if 1 < context < _WINDOW else _WINDOW, most_tokens, len(tokens))
    if length < 2:
        raise ValueError(
            f"a prediction needs 2 tokens, but the text has {len(tokens)} and the limit is "
            f"{most_tokens}"
        )
    windows = tokens.unfold(0, length, length)
    return windows[:: max(1, len(tokens) // most_tokens)][: most_tokens // length]


@torch.no_grad()
def log_probabilities(model: Any, windows: torch.Tensor) -> list[torch.Tensor]:
    """For each window, float32 [length - 1, vocabulary] on the CPU."""
    logits = (model(window[None]).logits[0, :-1] for window in windows.to(model.device))
    return [one.float().log_softmax(-1).cpu() for one in logits]


def perplexity(predicted: list[torch.Tensor], windows: torch.Tensor) -> float:
    pairs = zip(predicted, windows, strict=True)
    losses = [torch.nn.functional.nll_loss(guess, window[1:]) for guess, window in pairs]
    return float(torch.stack(losses).mean().double().exp())


def divergence(predicted: list[torch.Tensor], reference: list[torch.Tensor]) -> float:
    """KL(reference, predicted) in nats for each token."""
    pairs = zip(predicted, reference, strict=True)
    return float(torch.cat([(true.exp() * (true - guess)).sum(-1) for guess, true in pairs]).mean())
