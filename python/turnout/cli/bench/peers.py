"""Which peers a run has, and what each one is given."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

from turnout import _core


class Peer(NamedTuple):
    module: str
    package: str
    classes: str
    """Its contenders are this name with "Linear" and "Moe" after it."""
    formats: dict[int, tuple[str, ...]]
    """By the activations' bits. It sits out the other rows."""


_ANY = _core.quantized_formats
PEERS = {
    "torch": Peer("torch", "torch", "contenders.Torch", {16: _ANY, 8: _ANY}),
    "humming": Peer(
        "humming",
        "humming-kernels",
        "humming.Humming",
        {16: ("nvfp4", "mxfp4", "fp8", "w8"), 8: ("mxfp4", "fp8")},
    ),
    "cublas": Peer("torch", "torch", "cublas.Cublas", {8: ("fp8",)}),
    "deepgemm": Peer("deep_gemm", "deep_gemm", "deepgemm.DeepGemm", {8: ("fp8",)}),
}


def chosen(asked: list[str] | None, on_gpu: bool, bits: int) -> list[str]:
    def obstacle(name: str) -> str | None:
        peer = PEERS[name]
        if bits not in peer.formats:
            return "--activation-bits 8"
        if name != "torch" and not (on_gpu and find_spec(peer.module)):
            return f"a GPU, and the package {peer.package}"
        return None

    if asked is None:
        usable = [name for name in PEERS if obstacle(name) is None]
        return [name for name in usable if name != "torch"] if on_gpu and bits == 8 else usable
    for name in (names := [name for name in PEERS if name in asked]):
        if need := obstacle(name):
            raise ValueError(f"the peer {name} needs {need}")
    return names


def version_of(name: str) -> str:
    """vLLM's copy of DeepGEMM has no metadata, so ask once the peer has been imported."""
    if name == "deepgemm":
        return str(getattr(sys.modules.get("deep_gemm"), "__version__", "of unknown version"))
    return version(PEERS[name].package)


def contender_class(name: str, is_linear: bool) -> Any:
    """A peer is imported only if it runs."""
    file, stem = PEERS[name].classes.split(".")
    return getattr(
        import_module(f"{__package__}.{file}"), stem + ("Linear" if is_linear else "Moe")
    )
