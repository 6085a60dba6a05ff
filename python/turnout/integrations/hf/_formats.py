"""Which format each module is quantized to."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from turnout import _core

Quantize = str | Mapping[str, str | Sequence[Any] | None] | None

# The mappings that have a name. A model need not have every part of one.
PRESETS: dict[str, dict[str, str]] = {
    # Feed-forward layers are most of the weights, and attention loses the most for each of its own.
    "mixed": {"experts": "nvfp4", "mlp": "nvfp4", "feed_forward": "nvfp4", "*": "w8"}
}
# From this depth on, a preset gives the first and the last layer its format for "*". They lose
# several times what any other does, and are then at most an eighth of the model.
_DEEP = 16
ROUNDINGS = ("search", "plain")


class Format(NamedTuple):
    quantize: str
    group_size: int | None
    rounding: str = "search"

    def bytes_per_weight(self) -> float:
        layout = _core.WeightLayout(self.quantize, (128, 4096), group_size=self.group_size)
        return layout.nbytes / (128 * 4096)


class Formats:
    """Patterns and their formats, of which a module takes the first that matches."""

    def __init__(
        self, quantize: Quantize, group_size: int | None, rounding: str = "search"
    ) -> None:
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding is {rounding!r}, but must be one of {ROUNDINGS}")
        self._is_preset = isinstance(quantize, str) and quantize in PRESETS
        self.is_mapping = isinstance(quantize, Mapping)
        table: Any = {} if quantize is None else quantize
        if isinstance(quantize, str):
            if not quantize.startswith(names := (*PRESETS, *_core.formats)):
                raise ValueError(f"quantize is {quantize!r}, but must be one of {', '.join(names)}")
            table = PRESETS.get(quantize, {"*": quantize})
        if not isinstance(table, Mapping) or not all(isinstance(key, str) for key in table):
            raise TypeError(
                f"quantize is {quantize!r}, but must be a format or a mapping from patterns to them"
            )
        self._rules = {
            key: _format(key, value, group_size, rounding) for key, value in table.items()
        }
        self.formats = {one for one in self._rules.values() if one is not None}
        if group_size is not None and not self.formats:
            raise ValueError(f"group_size {group_size} needs a format to quantize to")
        if rounding == "plain" and not self.formats:
            raise ValueError("plain rounding needs a format to quantize to")
        self._used: set[str] = set()

    def fit_to(self, checkpoint: _core.Checkpoint) -> None:
        """Tells a preset which layer is the last. Call it before `choose`."""
        config = checkpoint.config
        text = config.get("text_config")
        layers = (text if isinstance(text, dict) else config).get("num_hidden_layers")
        if self._is_preset and isinstance(layers, int | float) and _DEEP <= layers < math.inf:
            ends = ("layers.0", f"layers.{int(layers) - 1}")
            self._rules = dict.fromkeys(ends, self._rules["*"]) | self._rules

    def choose(self, name: str, by_name_only: bool = False) -> Format | None:
        """A pattern is a glob that matches whole words of the name, between its dots."""
        for pattern, format in self._rules.items():
            is_named = pattern.rpartition(".")[2] == name.rpartition(".")[2]
            if fnmatchcase(f".{name}.", f"*.{pattern}.*") and (is_named or not by_name_only):
                self._used.add(pattern)
                return format
        return None

    def require_all_used(self, examples: list[str]) -> None:
        for pattern in self._rules if self.is_mapping else ():
            if pattern not in self._used:
                raise ValueError(
                    f"quantize has the pattern {pattern!r}, but it is the first match of no module "
                    f"that can be quantized, such as {', '.join(map(repr, examples))}"
                )


def _format(pattern: str, given: Any, group_size: int | None, rounding: str) -> Format | None:
    if given is None:
        return None
    pair = (given, group_size) if isinstance(given, str) else given
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise TypeError(
            f"quantize maps {pattern!r} to {given!r}, but must map it to a format, to "
            "(format, group_size) or to None"
        )
    format = Format(pair[0], pair[1], rounding)
    try:
        format.bytes_per_weight()  # It refuses an unknown format, and a group that it lacks.
    except TypeError:
        raise TypeError(f"{pair[0]} has no group size {pair[1]!r}") from None
    return format
