"""Checks that includes point one way, from the upper layers of the library to the lower ones."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder of src/ stands on. It may include those, and whatever they may.
FOUNDATIONS = {
    "base": [],
    "quant": ["base"],
    "runtime": ["base"],
    "backend/common": ["quant"],
    "backend/cpu": ["backend/common"],
    "backend/cuda/kernels": ["backend/common"],
    "backend/cuda/plan": ["backend/cuda/kernels"],
    "backend/cuda": ["backend/cuda/plan", "runtime"],
    "backend": ["backend/cpu", "backend/cuda"],
    "weight": ["backend"],
    "ops": ["weight"],
    "comm": ["runtime"],
    "nccl": ["comm"],
    "moe": ["ops", "comm"],
    "checkpoint": ["moe"],
}

# The layer of each header or folder in include/turnout/.
PUBLIC_HEADERS = {
    "dlpack.hpp": "base",
    "error.hpp": "base",
    "tensor.hpp": "base",
    "format.hpp": "quant",
    "system.hpp": "runtime",
    "array.hpp": "backend",
    "weight.hpp": "weight",
    "gather.hpp": "ops",
    "linear.hpp": "ops",
    "projections.hpp": "ops",
    "comm": "comm",
    "comm.hpp": "comm",
    "nccl": "nccl",
    "moe.hpp": "moe",
    "parallel.hpp": "moe",
    "checkpoint.hpp": "checkpoint",
    "turnout.hpp": "checkpoint",
}

INCLUDE = re.compile(r'\s*#\s*include\s*(?P<bracket>["<])(?P<name>[^">]+)')
STANDARD_HEADER = re.compile(r"[a-z_]+")


def reachable(layer: str) -> set[str]:
    return {layer}.union(*(reachable(lower) for lower in FOUNDATIONS[layer]))


def layer_of(name: str) -> str | None:
    """The layer of a file, named as an include names it."""
    folder, _, rest = name.partition("/")
    if ".." in rest.split("/"):
        return None
    if folder == "turnout":
        return PUBLIC_HEADERS.get(rest.partition("/")[0])
    return max((f for f in FOUNDATIONS if name.startswith(f"{f}/")), key=len, default=None)


def objection(layer: str, is_public: bool, bracket: str, name: str) -> str | None:
    if is_public and not (name.startswith("turnout/") or STANDARD_HEADER.fullmatch(name)):
        return "a public header includes only public and standard headers"
    target = layer_of(name)
    if target is None:
        return None if bracket == "<" else "name it from src/ or include/"
    return None if target in reachable(layer) else f"{layer} does not stand on {target}"


def faults(root: Path) -> Iterator[str]:
    for top in ("include", "src"):
        for path in sorted((root / top).rglob("*")):
            if path.suffix not in (".cpp", ".hpp", ".cuh"):
                continue
            shown = path.relative_to(root)
            layer = layer_of(path.relative_to(root / top).as_posix())
            if layer is None:
                yield f"{shown}: has no layer; give it one in tools/check_includes.py"
                continue
            for number, line in enumerate(path.read_text("utf-8").splitlines(), start=1):
                if found := INCLUDE.match(line):
                    reason = objection(layer, top == "include", found["bracket"], found["name"])
                    if reason:
                        yield f"{shown}:{number}: includes {found['name']}, but {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[1])) or None)
