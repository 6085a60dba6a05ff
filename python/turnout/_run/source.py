"""From the MODEL argument to a layer on disk."""

import glob
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from turnout import _core
from turnout._run.sample import write_sample

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_JSON_FILES = ["config.json", "hf_quant_config.json", "model.safetensors.index.json"]


@dataclass(frozen=True)
class Source:
    """One layer of a checkpoint, and how to quantize it."""

    checkpoint: _core.Checkpoint
    layer: int
    quantize: str | None

    def load(self, device: str) -> _core.MoE:
        return self.checkpoint.moe(self.layer, device=device, quantize=self.quantize)

    def router(self) -> _core.StridedView:
        return _core.layer_router(self.checkpoint, self.layer)

    def expert(self, index: int) -> list[_core.Weight]:
        """Its gate_up and down, on the CPU."""
        return _core.layer_expert(self.checkpoint, self.layer, index, quantize=self.quantize)


@contextmanager
def open_source(model: str | None, layer: int | None, quantize: str | None) -> Iterator[Source]:
    if model is None:
        with tempfile.TemporaryDirectory(prefix="turnout-") as folder:
            write_sample(Path(folder))
            yield _open(Path(folder), layer, quantize or "nvfp4")
    elif _HUB_NAME.fullmatch(model) and not Path(model).exists():
        yield _open(_download_layer(model, layer), layer, quantize)
    else:
        yield _open(Path(model), layer, quantize)


def _open(folder: Path, layer: int | None, quantize: str | None) -> Source:
    chosen, _ = _core.layer_files(folder, layer)
    return Source(_core.Checkpoint(folder), chosen, quantize)


def _download_layer(name: str, layer: int | None) -> Path:
    folder = _download(name, _JSON_FILES)
    _, files = _core.layer_files(folder, layer)
    # A snapshot's folder is named after its commit. Asking for that keeps shards and index in step.
    return _download(name, files, revision=folder.name)


def _download(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """Fetches those of `files` that the repository has into the hub's cache."""
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    # The hub client lets through the errors of whichever HTTP library its version uses.
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise _core.CheckpointError(
            f"{name}: is no folder here, and cannot be fetched from the hub: {cause}"
        ) from error
