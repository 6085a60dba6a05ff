"""From a MODEL argument to a folder, fetching no more of a hub model than is needed."""

import glob
import json
import os
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from turnout import _core
from turnout._terminal import without_controls

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SINGLE_FILE = "model.safetensors"
_ADAPTER = "adapter_config.json"
# If the repository has one of these and the folder lacks it, a different model would load.
_DEFINING_FILES = ["config.json", _ADAPTER]
_JSON_FILES = [*_DEFINING_FILES, "hf_quant_config.json", "model.safetensors.index.json"]
_SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.jinja",
    "*.model",
    "*.tiktoken",
    "*.py",
    "LICENSE*",
    "NOTICE*",
]
# Without one of these, a tokenizer still loads, but reads prompts differently.
TOKENIZER_FILES = ("tokenizer_config.json", "chat_template.jinja", "added_tokens.json")
_REQUESTS_AT_ONCE = 8


def is_hub_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None and not Path(model).exists()


def fetch_layer(name: str, layer: int | None) -> Path:
    folder = _download(name, _JSON_FILES, _DEFINING_FILES)
    return _download_beside(folder, name, _core.layer_files(folder, layer)[1])


def model_folder(model: str | os.PathLike[str], needs: Sequence[str] = (), **hub: Any) -> Path:
    """The folder itself, or for a hub name one with the whole model.

    Offline, the cache may lack a licence or the like, but no file that matches one of `needs`.
    `hub` has options of `snapshot_download`, such as `revision` and `token`.
    """
    if not isinstance(model, str) or not is_hub_name(model):
        return local_folder(model)
    folder = _download(
        model, _SMALL_FILES, [*_DEFINING_FILES, "generation_config.json", *needs], **hub
    )
    if (folder / _ADAPTER).exists():
        return folder  # Most callers refuse it, so its weights are not worth fetching.
    return _download_beside(folder, model, _core.tensor_files(folder), **hub)


def adapted_folder(model: str | os.PathLike[str], **hub: Any) -> Path:
    """As `model_folder`, but with the tensors of any adapter, and of any model beside that."""
    folder = model_folder(model, **hub)
    if not isinstance(model, str) or not is_hub_name(model) or not (folder / _ADAPTER).exists():
        return folder
    folder = _download(model, ["adapter_model.*"], [_ADAPTER], **hub)
    has_base = (folder / "config.json").exists()
    return (
        _download_beside(folder, model, _core.tensor_files(folder), **hub) if has_base else folder
    )


def local_folder(path: str | os.PathLike[str]) -> Path:
    # Path.expanduser raises for a name such as "~old".
    return Path(os.path.expanduser(path))  # noqa: PTH111


def fetch_headers(name: str, folder: Path) -> None:
    """Fills `folder` with files of the right sizes and headers, whose tensors are holes."""
    from huggingface_hub import parse_safetensors_file_metadata

    snapshot = _download(name, _JSON_FILES, _DEFINING_FILES)
    for file in _JSON_FILES:
        if (snapshot / file).exists():
            shutil.copyfile(snapshot / file, folder / file)

    def fetch(file: str) -> None:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if (snapshot / file).exists():
            (folder / file).symlink_to((snapshot / file).resolve())
            return
        with _reporting(name):
            tensors = parse_safetensors_file_metadata(name, file, revision=snapshot.name).tensors
        header = json.dumps(
            {
                key: {"dtype": info.dtype, "shape": info.shape, "data_offsets": info.data_offsets}
                for key, info in tensors.items()
            }
        ).encode()
        with (folder / file).open("wb") as hollow:
            hollow.write(struct.pack("<Q", len(header)) + header)
            size = max((info.data_offsets[1] for info in tensors.values()), default=0)
            hollow.truncate(hollow.tell() + size)

    if (folder / _ADAPTER).exists():
        return
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(fetch, _core.tensor_files(folder)))


def _download_beside(snapshot: Path, name: str, files: Sequence[str], **hub: Any) -> Path:
    if all((snapshot / file).exists() for file in files):
        return snapshot
    # A snapshot's folder is named after its commit. Asking for that keeps shards and index in step.
    patterns = [glob.escape(file) for file in files]
    hub["revision"] = snapshot.name
    _download(name, patterns, None, **hub)
    if not all((snapshot / file).exists() for file in files):
        _download(name, [_SINGLE_FILE], None, **hub)  # The index may be another build's.
    return snapshot


def _download(name: str, patterns: list[str], needs: list[str] | None, **hub: Any) -> Path:
    """Fetches whichever of these the repository has. Failing that, the cache's `needs` will do."""
    from huggingface_hub import snapshot_download

    with _reporting(name):
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, **hub))
        except OSError:
            if needs is not None:
                with suppress(OSError):
                    cached: dict[str, Any] = hub | {"local_files_only": True}
                    return Path(snapshot_download(name, allow_patterns=needs, **cached))
            raise


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    # The hub client lets through the errors of whichever HTTP library its version uses.
    except Exception as error:
        cause = without_controls(" ".join(str(error).split())) or type(error).__name__
        raise _core.CheckpointError(
            f"{name}: is no folder here, and cannot be fetched from the hub: {cause}"
        ) from error
