"""From the MODEL argument to a layer on disk."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout import _core, _hub
from turnout.cli.run.sample import write_sample
from turnout.integrations.hf._formats import Formats, Quantize


@dataclass(frozen=True)
class Source:
    """One layer of a checkpoint, and how to quantize it."""

    checkpoint: _core.Checkpoint
    layer: int
    options: dict[str, Any]  # The fields of a `Format`.

    def load(self, device: str) -> _core.MoE:
        layer: _core.MoE = self.checkpoint.moe(self.layer, device=device, **self.options)
        return layer

    def router(self) -> _core.StridedView:
        return _core.layer_router(self.checkpoint, self.layer)

    def extras(self) -> tuple[dict[str, _core.StridedView], list[_core.Weight]]:
        """Its biases and the shared expert's gate; and that expert's gate_up and down."""
        return _core.layer_extras(self.checkpoint, self.layer, **self.options)

    def expert(self, index: int) -> list[_core.Weight]:
        """Its gate_up and down, on the CPU."""
        return _core.layer_expert(self.checkpoint, self.layer, index, **self.options)


@contextmanager
def open_source(
    model: str | None,
    layer: int | None,
    quantize: Quantize,
    group_size: int | None = None,
    rounding: str = "search",
) -> Iterator[Source]:
    formats = Formats(quantize or ("nvfp4" if model is None else None), group_size, rounding)
    if model is None:
        with tempfile.TemporaryDirectory(prefix="turnout-") as folder:
            write_sample(Path(folder))
            yield _open(Path(folder), layer, formats)
    elif _hub.is_hub_name(model):
        yield _open(_hub.fetch_layer(model, layer), layer, formats)
    else:
        yield _open(_hub.local_folder(model), layer, formats)


def _open(folder: Path, layer: int | None, formats: Formats) -> Source:
    chosen, _ = _core.layer_files(folder, layer)
    checkpoint = _core.Checkpoint(folder)
    formats.fit_to(checkpoint)
    block = re.compile(rf"(.*\.)?layers\.{chosen}\.({'|'.join(_core.block_names())})\.")
    prefixes = (found[0] for name in checkpoint.tensor_names() if (found := block.match(name)))
    experts = next(prefixes, f"layers.{chosen}.") + "experts"
    format = formats.choose(experts)
    formats.require_all_used([experts])
    return Source(checkpoint, chosen, format._asdict() if format else {"quantize": None})
