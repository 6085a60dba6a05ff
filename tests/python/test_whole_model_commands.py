"""`turnout chat` and `quality`, prompts from stdin, and the options that commands share."""

import io
import json
import math
import sys

import pytest
import torch
import transformers

from models import edit_json, save_model, save_tokenizer
from moe_types import save_shrunk
from turnout import hf
from turnout.cli import main

ROLES = "{'system': 'w27', 'user': 'w28', 'assistant': 'w29'}"
TEMPLATE = "{% for m in messages %}{{ " + ROLES + "[m.role] }} {{ m.content }} {% endfor %}w31"
ON_CPU = ("--device", "cpu", "--dtype", "float32")


@pytest.fixture
def folder(tmp_path):
    save_tokenizer(save_model(tmp_path / "model", "qwen3"))
    (tmp_path / "model" / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path / "model"


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*words, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        try:
            result = main([*map(str, words)])
        except SystemExit as misuse:
            result = misuse.code
        assert result == status
        return capsys.readouterr()

    return run


def test_chat_gives_the_model_the_system_message_and_the_history(folder, command):
    words = ("chat", folder, *ON_CPU, "--system", "w1 w2", "--max-tokens", 4, "--json")
    printed = command(*words, stdin=b"\xef\xbb\xbfw5 w6\r\n\r\nw7").out
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = [27, 1, 2]
    for line, message in zip(printed.splitlines(), ([5, 6], [7]), strict=True):
        tokens += [28, *message]
        answer = reference.generate(torch.tensor([[*tokens, 31]]), max_new_tokens=4)[0, -4:]
        report = json.loads(line)
        assert report["prompt_tokens"] == len(tokens) + 1
        assert report["text"] == tokenizer.decode(answer) != ""
        tokens += [29, *tokenizer(report["text"]).input_ids]


def test_a_full_context_drops_the_oldest_exchange(folder, command):
    edit_json(folder / "config.json", {"max_position_embeddings": 14})
    words = ("chat", folder, *ON_CPU, "--system", "w1", "--max-tokens", 2, "--json")
    printed = command(*words, stdin=b"w5\nw6\nw7\n")
    assert [json.loads(line)["prompt_tokens"] for line in printed.out.splitlines()] == [5, 10, 10]
    assert printed.err.count("the oldest exchange") == 1
    assert "context of 14" in command(*words, stdin=b"w5 " * 20, status=1).err


def test_chat_refuses_what_its_template_cannot_do(folder, command):
    template = folder / "chat_template.jinja"
    for text, cause in (
        ("{{ messages[-1].content }}", "--system is given, but the chat template leaves it out"),
        ("{{ raise_exception('no \x1b[2J') }}", "refuses it: no \\x1b[2J"),
    ):
        template.write_text(text)
        assert cause in command("chat", folder, "--system", "w1", status=1).err
    template.unlink()
    assert "has no chat template" in command("chat", folder, status=1).err


def test_an_answer_stays_text(folder, command):
    save_tokenizer(folder, spelling="\x1b[{}m")
    printed = command("chat", folder, *ON_CPU, "--max-tokens", 3, stdin=b"hello").out
    assert "\\x1b[" in printed
    assert "\x1b" not in printed


def test_generate_takes_its_prompt_from_stdin(folder, command):
    words = ("generate", folder, *ON_CPU, "--max-tokens", 4, "--quantize", "mixed")
    given, piped = (
        command(*words, "--prompt", "w5 w6"),
        command(*words, stdin=b"\xef\xbb\xbfw5\r\nw6\r\n"),
    )
    assert piped.out == given.out
    assert "4 read" in piped.err
    assert "there is no prompt" in command(*words, status=1).err
    assert "stdin is not UTF-8" in command(*words, stdin=b"\xff", status=1).err


def test_quality_agrees_with_pytorchs_own_losses(folder, command, tmp_path):
    tokens, text = torch.arange(40)[None] * 7 % 32, tmp_path / "text"
    text.write_text("\r\n".join(f"w{number}" for number in tokens[0]), encoding="utf-8-sig")
    words = ("quality", folder, *ON_CPU, "--text", text, "--quantize", "experts=w4:64,*=w8")
    report = json.loads(command(*words, "--json").out)
    model = hf.from_pretrained(folder, {"experts": ("w4", 64), "*": "w8"}, "cpu", torch.float32)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        own, stored = (one(tokens, labels=tokens) for one in (model, reference))
    guess, true = (torch.distributions.Categorical(logits=o.logits[0, :-1]) for o in (own, stored))
    assert report["tokens"] == 40
    expected = float(torch.distributions.kl_divergence(true, guess).mean())
    assert report["kl"] == pytest.approx(expected, rel=0.01)
    for key, output in (("quantized", own), ("stored", stored)):
        assert report[key]["perplexity"] == pytest.approx(math.exp(output.loss), rel=1e-4)
    assert report["quantized"]["weight_bytes"] == model.get_memory_footprint()
    assert f"{report['kl']:.5f}" in command(*words).out
    text.write_text("")
    assert "the text has 0" in command(*words, status=1).err


def test_quality_reads_no_further_than_the_context(tmp_path, command):
    save_tokenizer(save_model(tmp_path, "dense"))
    edit_json(tmp_path / "config.json", {"max_position_embeddings": 8})
    tokens = torch.arange(24).view(3, 8) * 7 % 32
    (text := tmp_path / "text").write_text(" ".join(f"w{number}" for number in tokens.flatten()))
    words = ("quality", tmp_path, *ON_CPU, "--text", text, "--quantize", "w8", "--json")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = math.exp(reference(tokens, labels=tokens).loss.item())
    stored = json.loads(command(*words).out)["stored"]
    assert stored["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_text_that_cannot_be_read_is_named(folder, command, monkeypatch, capsys):
    for name, option in (("generate", "--prompt"), ("chat", "--system")):
        assert f"{option}: is not UTF-8" in command(name, folder, option, "caf\udce9", status=2).err
    assert "not '0,7'" in command("chat", folder, "--temperature", "0,7", status=2).err
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["generate", str(folder)]) == 1
    assert "stdin is closed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("qwen2", "mixed"), ("mixtral", "experts=affine3:64,lm_head=w8"), ("dense", "w4")],
)
def test_inspect_foresees_the_memory_of_loading(tmp_path, command, family, quantize):
    save_tokenizer(save_model(tmp_path, family))
    words = (tmp_path, "--quantize", quantize, "--json")
    foreseen = json.loads(command("inspect", *words).out)["quantized"]["bytes"]
    loaded = command("generate", *words, "--prompt", "w5", "--max-tokens", 1, "--device", "cpu")
    # A router counts as quantized, which shows in so small a model.
    assert foreseen == pytest.approx(json.loads(loaded.out)["weight_bytes"], rel=0.06)
    assert "with --quantize" in command("inspect", *words[:-1]).out


def test_inspect_refuses_to_quantize_again(folder, command, tmp_path):
    other = save_shrunk(tmp_path / "other", "phimoe")  # Its family has no row.
    for source in (folder, other):
        out = tmp_path / f"{source.name}-packed"
        command("quantize", source, out, "--format", "experts=w4:32,*=w8:64")
        command("inspect", out, "--quantize", "experts=w4:32,*=w8:64")
        for quantize, stored in [
            ("nvfp4", ""),
            ("experts=w4:64", "w4 (group 32)"),
            ("experts=w8:64", "w4 (group 32)"),
            ("q_proj=w8:32", "w8 (group 64)"),
        ]:
            printed = command("inspect", out, "--quantize", quantize, status=1)
            assert f"is already {stored}" in printed.err


def test_run_takes_presets_and_patterns(folder, command):
    for quantize, format in (("mixed", "nvfp4"), ("layers.1.*.experts=w4:64", "w4")):
        words = ("run", folder, "--layer", 1, "--quantize", quantize, "--device", "cpu")
        assert json.loads(command(*words, "--ranks", 1, "--json").out)["format"] == format


@pytest.mark.parametrize("name", ["run", "generate", "chat", "quality", "inspect"])
def test_every_command_names_an_option_that_it_cannot_honour(folder, command, name):
    for options, status, cause in (
        ("--quantize int3", 2, "'int3', but must be one of mixed, nvfp4"),
        ("--quantize experts=w4:big", 2, "'experts=w4:big'"),
        ("--quantize experts=w4,experts=w8", 2, "'experts' is given twice"),
        ("--quantize expert=w4", 1, "pattern 'expert'"),
        ("--quantize nvfp4 --group-size 64", 1, "64"),
        ("--quantize w4 --group-size 0", 2, "--group-size"),
        ("--quantize experts=none --rounding plain", 1, "plain rounding needs a format"),
    ):
        assert cause in command(name, folder, *options.split(), stdin=b"w5", status=status).err
