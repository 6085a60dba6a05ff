"""`turnout chat`: a conversation with a whole model."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from turnout.cli.arguments import stdin_as_text, utf8
from turnout.cli.decoding import add_decoding, encode_messages, has_room, respond, seed
from turnout.cli.whole_model import add_whole_model, load_model, open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_whole_model(parser)
    parser.add_argument("--system", type=utf8, metavar="TEXT", help="the system message")
    add_decoding(parser)
    parser.add_argument("--json", action="store_true", help="print each answer as a line of JSON")


def main(args: argparse.Namespace) -> int:
    folder, tokenizer = open_model(args)
    if not tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template; `turnout generate` needs none")
    opening = [] if args.system is None else [_system_message(tokenizer, args.system)]
    model = load_model(folder, args)
    seed(args)
    history: list[dict[str, str]] = []
    for message in _messages():
        history.append({"role": "user", "content": message})
        prompt = encode_messages(tokenizer, opening + history)
        while len(history) > 1 and not has_room(model, prompt, args.max_tokens):
            print("(the context is full, so the oldest exchange is dropped)", file=sys.stderr)
            del history[:2]
            prompt = encode_messages(tokenizer, opening + history)
        report = respond(model, tokenizer, prompt, args)
        history.append({"role": "assistant", "content": report["text"]})
        if args.json:
            print(json.dumps(report), flush=True)
    return 0


def _system_message(tokenizer: Any, text: str) -> dict[str, str]:
    """Some templates refuse one, and some leave it out without a word."""
    from jinja2 import TemplateError

    system, user = {"role": "system", "content": text}, {"role": "user", "content": ""}
    probe = {"role": "system", "content": "the-system-message"}
    try:
        rendered = tokenizer.apply_chat_template([probe, user], tokenize=False)
    except TemplateError as error:
        raise ValueError(f"--system is given, but the chat template refuses it: {error}") from None
    if probe["content"] not in rendered:
        raise ValueError("--system is given, but the chat template leaves it out")
    return system


def _messages() -> Iterator[str]:
    """The lines of stdin that are not blank."""
    with stdin_as_text() as stdin, suppress(EOFError):
        is_typed = stdin.isatty() and sys.stdout.isatty()
        if is_typed:
            print("Each line is a message. Ctrl-D ends the chat.", file=sys.stderr)
            with suppress(ImportError):
                import readline  # noqa: F401  With it, `input` edits lines and recalls earlier ones.
        while True:
            if (line := input("\n> " if is_typed else "")).strip():
                yield line
