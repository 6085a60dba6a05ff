"""`turnout paths`: where the package keeps what C and C++ programs need."""

import argparse
import json
from pathlib import Path

from turnout import _core

_PLACES = {
    "include": "include",
    "lib": "lib",
    "cmake": "lib/cmake/turnout",
    "nccl": "lib/turnout/libnccl.so.2",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", choices=list(_PLACES), help="print only this path")
    parser.add_argument("--json", action="store_true", help="print the paths as JSON")


def main(args: argparse.Namespace) -> int:
    package = Path(_core.__file__).parent
    paths = {name: package / _PLACES[name] for name in ([args.name] if args.name else _PLACES)}
    for path in paths.values():
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist; only an installed wheel has it")
    if args.json:
        print(json.dumps({name: str(path) for name, path in paths.items()}, indent=2))
    elif args.name:
        print(paths[args.name])
    else:
        print("\n".join(f"{name:<10}{path}" for name, path in paths.items()))
    return 0
