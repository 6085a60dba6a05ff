"""The `turnout` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from turnout import __version__
from turnout._terminal import text_only, without_controls

# Each is the module `turnout.cli.<name>`, with `add_arguments(parser)` and `main(args) -> int`.
_COMMANDS = {
    "run": "run one MoE layer of a checkpoint, and report its error and its speed",
    "generate": "continue a prompt with a whole model, and report its speed and its memory",
    "chat": "talk with a whole model, one message a line",
    "quality": "report what quantizing costs a model in KL and perplexity, and saves in memory",
    "inspect": "report a checkpoint's family, formats, memory and unused tensors, from its headers",
    "quantize": "write a checkpoint as a compressed-tensors one, with weights of 4 or 8 bits",
    "bench": "time linear and MoE layers against the hardware's floor and other libraries",
    "doctor": "report the devices, compiler and cache found, and how to get what is missing",
    "paths": "print where the C++ headers, the libraries and the CMake package are",
}

_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def _report(program: str, message: str) -> None:
    print(f"{program}: error: {without_controls(' '.join(message.split()))}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report(self.prog, f"{message} (see `{self.prog} --help`)")
        sys.exit(_MISUSED)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Imports only the chosen command, so that `doctor` works when another one cannot."""
    parser = _Parser(
        prog="turnout",
        description="Mixture-of-Experts and linear layers with quantized weights.",
    )
    parser.add_argument("--version", action="version", version=f"turnout {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name == chosen:
            module = import_module(f"turnout.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. An error takes one line of stderr."""
    words = sys.argv[1:] if argv is None else list(argv)
    chosen = next((word for word in words if word in _COMMANDS), None)
    try:
        args = _parser(chosen).parse_args(words)
        with text_only():
            status: int = args.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Otherwise Python would fail again, loudly, when it flushes stdout on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if os.environ.get("TURNOUT_TRACEBACK") == "1":
            raise
        _report(f"turnout {chosen}" if chosen else "turnout", str(error) or type(error).__name__)
        return _FAILED
    return status
