"""Folders as people have them: edited, half replaced, left over, or in the hub's cache."""

import codecs
import json
import logging
import os
import re
import shutil
import time
import warnings

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import turnout as tn
from models import edit_json, read_config, save_model, save_tokenizer, write_model
from support import random
from turnout import _hub
from turnout._terminal import text_only
from turnout.cli import main

INDEX = "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"
GENERATE = ["--prompt", "w5 w6", "--max-tokens", "4", "--device", "cpu"]


def logits_of(path):
    return tn.hf.from_pretrained(path, device="cpu")(torch.arange(12)[None]).logits


def run(capsys, *words, status=0):
    capsys.readouterr()
    assert main([*map(str, words)]) == status
    return capsys.readouterr()


def shards_of(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("original"), "deepseek", max_shard_size="3MB")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def logits(original):
    return logits_of(original)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def replace_shard(file, way):
    """With one of the same size, names and time of modification."""
    time.sleep(0.012)  # A file's times may be as coarse as the kernel's tick.
    status, new = file.stat(), file.with_suffix(".new")
    save_file({name: -tensor for name, tensor in load_file(file).items()}, new, {"format": "pt"})
    assert new.stat().st_size == status.st_size
    if way == "renamed":
        new.replace(file)
    elif way == "linked":
        file.unlink()
        file.symlink_to(new)
    else:
        file.write_bytes(new.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("way", ["renamed", "rewritten", "linked"])
@pytest.mark.parametrize("was_read", [True, False])
def test_a_replaced_shard_is_refused(folder, way, was_read):
    checkpoint = tn.Checkpoint(folder)
    if was_read:
        checkpoint.tensor(EMBEDDING)
    replace_shard(folder / shards_of(folder)[EMBEDDING], way)
    with pytest.raises(tn.CheckpointError, match="has changed"):
        checkpoint.tensor(EMBEDDING)


@pytest.mark.parametrize("change", ["shard", "config"])
def test_a_late_shard_is_refused_if_anything_else_has_changed(folder, original, change):
    late = shards_of(folder)[EMBEDDING]
    (folder / late).unlink()
    patient, misled = tn.Checkpoint(folder), tn.Checkpoint(folder)
    shutil.copy(original / late, folder)
    assert torch.equal(
        torch.from_dlpack(patient.tensor(EMBEDDING)), load_file(folder / late)[EMBEDDING]
    )
    if change == "shard":
        replace_shard(folder / max(set(shards_of(folder).values()) - {late}), "renamed")
    else:
        edit_json(folder / "config.json", {"routed_scaling_factor": 9})
    with pytest.raises(tn.CheckpointError, match="has changed"):
        misled.tensor(EMBEDDING)


def test_the_quantization_file_is_the_one_that_was_opened(folder):
    checkpoint = tn.Checkpoint(folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT4_AWQ"}}')
    assert checkpoint.moe(1).num_experts == 12
    with pytest.raises(tn.CheckpointError, match="INT4_AWQ"):
        tn.Checkpoint(folder).moe(1)


def test_a_model_outlives_its_files(folder, logits):
    model = tn.hf.from_pretrained(folder, device="cpu")
    for file in folder.glob("*.safetensors"):
        os.truncate(file, 0)
    assert torch.equal(model(torch.arange(12)[None]).logits, logits)


def test_a_shard_truncated_during_a_load_is_an_error(folder, monkeypatch):
    from turnout.integrations.hf._plan import ModulePlan

    file, decide = folder / shards_of(folder)[EMBEDDING], ModulePlan.__init__
    monkeypatch.setattr(
        ModulePlan, "__init__", lambda *given: decide(*given) or os.truncate(file, 99)
    )
    with pytest.raises(tn.CheckpointError, match="has changed"):
        logits_of(folder)


def test_an_index_may_list_what_the_model_does_not_need(capsys, folder, logits):
    shards = shards_of(folder)
    more = {"mtp.fc.weight": shards[EMBEDDING], "model.layers.2.enorm.weight": "gone.safetensors"}
    edit_json(folder / INDEX, {"weight_map": shards | more})
    assert torch.equal(logits_of(folder), logits)
    edit_json(folder / INDEX, {"weight_map": shards | {"model.extra.weight": shards[EMBEDDING]}})
    assert "model.extra.weight" in run(capsys, "inspect", folder, status=1).err


def test_an_index_of_another_build_is_named(folder):
    shards = shards_of(folder)
    edit_json(folder / INDEX, {"weight_map": dict.fromkeys(shards, "other.safetensors")})
    with pytest.raises(tn.CheckpointError, match=f"{min(shards.values())}.*another build"):
        logits_of(folder)


@pytest.mark.parametrize("role", ["stray", "shard", "whole"])
def test_a_single_file_beside_an_index(folder, logits, role):
    shards, single = shards_of(folder), folder / "model.safetensors"
    if role == "stray":
        save_file({"mtp.fc.weight": random(2, 2)}, single)
    elif role == "shard":
        (folder / (first := shards[EMBEDDING])).rename(single)
        renamed = {name: single.name if file == first else file for name, file in shards.items()}
        edit_json(folder / INDEX, {"weight_map": renamed})
    else:
        files = list(folder.glob("*.safetensors"))
        save_file({k: v for file in files for k, v in load_file(file).items()}, single)
        replace_shard(files[0], "renamed")
    assert torch.equal(logits_of(folder), logits)


def test_a_path_from_the_home_folder(capsys, folder, logits, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert tn.Checkpoint("~/model").moe_layers == [1]
    assert torch.equal(logits_of("~/model"), logits)
    assert run(capsys, "generate", "~/model", *GENERATE).out.startswith("w")


def test_files_saved_by_notepad(capsys, folder, original):
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    expected = run(capsys, "generate", original, *GENERATE).out
    assert run(capsys, "generate", folder, *GENERATE).out == expected


@pytest.mark.parametrize(
    "spell", [float, lambda text: int(n) if (n := float(text)) % 1 == 0 else n]
)
def test_numbers_of_either_type(capsys, folder, spell):
    edit_json(folder / "config.json", {"routed_scaling_factor": 2.0})
    edit_json(
        folder / "generation_config.json",
        {"repetition_penalty": 2.0, "top_k": 3, "do_sample": True},
    )
    options = [*GENERATE, "--temperature", 1, "--seed", 1]
    expected = run(capsys, "generate", folder, *options).out
    for file in (folder / "config.json", folder / "generation_config.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text(), parse_int=spell, parse_float=spell))
        )
    assert run(capsys, "generate", folder, *options).out == expected


@pytest.mark.parametrize("alone", [True, False])
def test_an_adapter_is_refused_by_name(capsys, folder, tmp_path, alone):
    if alone:
        shutil.rmtree(folder)
        folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for load in (logits_of, lambda path: tn.Checkpoint(path).moe(1)):
        with pytest.raises(tn.CheckpointError, match=r"adapter_config\.json"):
            load(folder)
    for command, *more in (
        ["run", "--device", "cpu"],
        ["inspect"],
        ["generate", *GENERATE],
        ["quantize", tmp_path / "out", "--format", "w8"],
    ):
        assert "adapter_config.json" in run(capsys, command, folder, *more, status=1).err


def test_inspect_fails_for_an_unknown_family_only_if_it_has_experts(capsys, folder, tmp_path):
    edit_json(folder / "config.json", {"model_type": "unheard_of"})
    assert "unheard_of" in run(capsys, "inspect", folder, status=1).err
    assert "llama" in run(capsys, "inspect", save_model(tmp_path, "dense")).out


def test_no_text_of_a_file_acts_on_the_terminal(capsys, tmp_path):
    def assert_shown_as_text(text):
        assert "[/b]" in text
        assert not re.search("[\x1b\x07\x9b\u202e]", text)

    name = "\x1b]0;\x07\x9b\u202e[/b]"
    folder = save_model(tmp_path / "model", "mixtral")
    save_tokenizer(folder, name + "{}")
    edit_json(folder / "tokenizer_config.json", {"unk_token": None})
    assert_shown_as_text(run(capsys, "generate", folder, *GENERATE).out)

    tensors, config = load_file(folder / "model.safetensors"), read_config(folder)
    write_model(folder, tensors | {f"{name}.weight": random(4, 4)}, config)
    assert_shown_as_text(run(capsys, "inspect", folder).out)
    out = tmp_path / name
    out.parent.mkdir()
    assert_shown_as_text(run(capsys, "quantize", folder, out, "--format", "w8").out)
    assert_shown_as_text(run(capsys, "run", out / "absent", status=1).err)
    for changes in ({}, {"dtype": name}, {"rope_parameters": {"rope_type": name}}):
        (folder / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(tn.CheckpointError) as refusal:
            logits_of(folder)
        assert_shown_as_text(str(refusal.value))


def test_logs_and_warnings_are_shown_as_text(caplog):
    with text_only():
        logging.getLogger("other").error("%s", "\x1b[2J")
        assert r"\x1b[2J" in warnings.formatwarning("\x1b[2J", UserWarning, "file", 1)
    assert caplog.messages == [r"\x1b[2J"]


@pytest.fixture
def snapshot(folder, tmp_path, monkeypatch):
    """The model as "some/model" in the cache of a machine that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    entry, commit = tmp_path / "models--some--model", "c" * 40
    (entry / "refs").mkdir(parents=True)
    (entry / "refs/main").write_text(commit)
    return shutil.copytree(folder, entry / "snapshots" / commit)


def list_repository(snapshot, *more):
    """As the hub's client remembers it from a download of some of the files."""
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    names = [*(file.name for file in snapshot.iterdir()), *more]
    entries = dict.fromkeys(names, TreeCacheEntry(size=1, blob_id="b" * 40))
    write_tree_cache(str(snapshot.parents[1]), snapshot.name, entries)


@pytest.mark.parametrize("listed", [True, False])
def test_an_offline_cache_needs_only_the_model(capsys, snapshot, logits, listed):
    if listed:
        list_repository(snapshot, "LICENSE", "README.md", "modeling.py", "original/config.json")
    assert torch.equal(logits_of("some/model"), logits)
    assert run(capsys, "generate", "some/model", *GENERATE).out.startswith("w")
    assert "deepseek_v3" in run(capsys, "inspect", "some/model").out
    assert _hub.fetch_layer("some/model", 1) == snapshot


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "generation_config.json", "chat_template.jinja"]
)
def test_an_offline_cache_may_not_lack_what_changes_the_result(capsys, snapshot, name):
    list_repository(snapshot, name)
    (snapshot / name).unlink(missing_ok=True)
    assert name in run(capsys, "generate", "some/model", *GENERATE, status=1).err


def test_the_root_of_a_caches_entry_points_at_its_snapshot(snapshot):
    with pytest.raises(tn.CheckpointError, match=f"snapshots/{snapshot.name}"):
        tn.Checkpoint(snapshot.parents[1])
