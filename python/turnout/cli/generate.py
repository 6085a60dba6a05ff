"""`turnout generate`: a whole model continues a prompt."""

import argparse
import json
import sys
from typing import Any

from turnout.cli.arguments import size_text, stdin_as_text, utf8
from turnout.cli.decoding import add_decoding, encode_messages, respond, seed
from turnout.cli.whole_model import add_whole_model, load_model, open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", type=utf8, metavar="TEXT", help="(default: all of stdin)")
    add_whole_model(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    add_decoding(parser)
    parser.add_argument("--json", action="store_true", help="print the text and figures as JSON")


def main(args: argparse.Namespace) -> int:
    text = _piped_prompt() if args.prompt is None else args.prompt
    folder, tokenizer = open_model(args)
    prompt = _encode(tokenizer, text, args.raw)
    model = load_model(folder, args)
    seed(args)
    report = respond(model, tokenizer, prompt, args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(_describe(report), file=sys.stderr)
    return 0


def _piped_prompt() -> str:
    with stdin_as_text() as stdin:
        text = "" if stdin.isatty() else stdin.read().removesuffix("\n")
    if not text:
        raise ValueError("there is no prompt: give --prompt, or pipe one to stdin")
    return text


def _encode(tokenizer: Any, text: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        tokens = tokenizer(text, return_tensors="pt")["input_ids"]
    else:
        tokens = encode_messages(tokenizer, [{"role": "user", "content": text}])
    if tokens.numel() == 0:
        raise ValueError(f"the prompt {text!r} has no tokens")
    return tokens


def _describe(report: dict[str, Any]) -> str:
    rate = report["tokens_per_second"]
    return (
        "\ntokens  {prompt_tokens} read, {new_tokens} written\n"
        "speed   the first in {first_token_seconds:.2f} s".format(**report)
        + (f", then {rate:.1f} tokens/s" if rate else "")
        + f"\nmemory  {size_text(report['weight_bytes'])} of weights, "
        f"{size_text(report['peak_bytes'])} at the peak, on {report['device']}"
    )
