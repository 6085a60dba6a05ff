"""A PEFT adapter in the folder that a model is loaded from."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils.import_utils import is_peft_available

from turnout import _core, _hub
from turnout.integrations.hf._config import errors_about

_CONFIG = "adapter_config.json"


def base_checkpoint(folder: Path) -> _core.Checkpoint:
    """The model without any adapter beside it, which the caller is to apply."""
    if not (folder / _CONFIG).exists():
        return _core.Checkpoint(folder)
    _require_peft(folder)
    return _core.base_model(_core.Checkpoint(folder))


def base_and_adapter(
    path: str | os.PathLike[str], revision: str | None, **hub: Any
) -> tuple[Path, Path | None]:
    """The folders of the model and of any adapter. They may be the same."""
    folder = _hub.adapted_folder(path, revision=revision, **hub)
    if not (folder / _CONFIG).exists():
        return folder, None
    _require_peft(folder)
    if (folder / "config.json").exists():
        return folder, folder
    with errors_about(str(folder / _CONFIG)):
        name = os.fspath(json.loads((folder / _CONFIG).read_bytes())["base_model_name_or_path"])
    base = _hub.model_folder(name, **hub)
    if (base / _CONFIG).exists():
        raise _core.CheckpointError(f"{folder / _CONFIG}: its base model has an adapter too")
    return base, folder


def apply_adapter(model: Any, folder: Path) -> None:
    with errors_about(str(folder / _CONFIG)):
        report = model.load_adapter(str(folder))
    if faults := {*report.missing_keys, *report.unexpected_keys}:
        raise _core.CheckpointError(
            f"{folder / _CONFIG}: the adapter's tensor {min(faults)!r} is missing or has no place"
        )


def _require_peft(folder: Path) -> None:
    """Without it, transformers would load the model and leave the adapter out."""
    if not is_peft_available():
        raise _core.CheckpointError(
            f"{folder / _CONFIG}: applying an adapter needs PEFT: pip install peft"
        )
