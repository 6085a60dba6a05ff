"""What `turnout quantize` does to files: which it copies, replaces and leaves, and who may read."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import turnout as tn
from models import write_model
from support import random
from turnout import _core
from turnout.cli import main
from turnout.integrations.hf._formats import Formats

MODULE = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def model(tmp_path):
    tensors = {f"{MODULE}.weight": random(64, 64), "model.embed_tokens.weight": random(8192, 64)}
    folder = write_model(tmp_path / "model", tensors, {"model_type": "llama"})
    (folder / "model.safetensors").chmod(0o644)
    return folder


def quantize(model, out, *more):
    return main(["quantize", str(model), str(out), "--format", "w8", *more])


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files_in(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def mode_of(path):
    return path.stat().st_mode & 0o777


def test_a_models_other_files_are_copied_and_no_more(tmp_path, model):
    parts = [
        *("additional_chat_templates/tool_use.jinja", "chat_template.json", "modeling_x.py"),
        *("qformer_tokenizer/vocab.txt", "audio_tokenizer_config.json", "mm_projector.bin"),
        *("vision_tower/config.json", "vision_tower/model.safetensors", "mtp.safetensors"),
        *("layers/__init__.py", "USE_POLICY.md", "LICENSE"),
    ]
    fill(model, *parts, ".git/config", ".env", "notes.txt", "hf_token.txt", "optimizer.pt")
    fill(model, "pytorch_model.bin", "consolidated.safetensors", "checkpoint-5/tokenizer.json")
    fill(model, "model-00001-of-00002.safetensors", "layers/__pycache__/a.pyc")
    assert quantize(model, tmp_path / "out") == 0
    written = files_in(tmp_path / "out")
    assert set(written) == {*parts, "config.json", "model.safetensors"}
    assert all(written[name] == name.encode() for name in parts)


def test_links_are_followed_only_within_the_source(capsys, tmp_path, model):
    fill(tmp_path, "secret/key", "model/original/spm", "model/.git/config")
    (model / "tokenizer.model").symlink_to("original/spm")
    (model / "tokenizer.json").symlink_to("../secret/key")
    (model / "hop").symlink_to(tmp_path / "secret")
    (model / "LICENSE").symlink_to("hop/key")
    (model / "NOTICE").symlink_to(".git/config")
    (model / "additional_chat_templates").symlink_to("../secret")
    (model / "vision").symlink_to(".")
    assert quantize(model, tmp_path / "out") == 0
    assert set(files_in(tmp_path / "out")) == {
        "config.json",
        "model.safetensors",
        "tokenizer.model",
    }
    assert "tokenizer.json was not copied" in capsys.readouterr().out

    (tmp_path / "secret/key").write_text('{"password": "x"}')
    (model / "config.json").unlink()
    (model / "config.json").symlink_to("../secret/key")
    assert quantize(model, tmp_path / "other") == 1
    assert "link that leaves" in capsys.readouterr().err


def test_a_hub_snapshot_is_read_through_its_links(tmp_path, model):
    fill(model, "tokenizer.json", "additional_chat_templates/rag.jinja")
    repository = tmp_path / "hub/models--a--b"
    snapshot = repository / "snapshots/0123"
    fill(tmp_path, "hub/blobs/ab/shared", "hub/token")
    (repository / "blobs").mkdir(parents=True)
    for number, name in enumerate(names := list(files_in(model))):
        blob, link = (model / name).rename(repository / f"blobs/{number}"), snapshot / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (repository / "blobs/large").symlink_to("../../blobs/ab/shared")
    (snapshot / "tokenizer.model").symlink_to("../../blobs/large")
    (snapshot / "LICENSE").symlink_to("../../../token")
    assert quantize(snapshot, tmp_path / "out") == 0
    assert set(files_in(tmp_path / "out")) == {*names, "tokenizer.model"}
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_an_adapter_is_refused(capsys, tmp_path, model):
    (model / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert quantize(model, tmp_path / "out") == 1
    assert "adapter" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_force_replaces_only_the_checkpoint(tmp_path, model):
    out = tmp_path / "out"
    fill(model, "tokenizer.model", "additional_chat_templates/old.jinja")
    assert quantize(model, out, "--shard-mb", "1") == 0
    assert (out / "model.safetensors.index.json").exists()
    own = [
        ".git/HEAD",
        "README.md",
        "eval.py",
        "tokenizer_notes.md",
        "runs/config.json",
        "lora.safetensors",
    ]
    fill(out, *own)
    (model / "tokenizer.model").rename(model / "tokenizer.json")
    shutil.rmtree(model / "additional_chat_templates")
    assert quantize(model, out, "--force") == 0
    written = files_in(out)
    assert set(written) == {*own, "config.json", "model.safetensors", "tokenizer.json"}
    assert all(written[name] == name.encode() for name in own)
    assert tn.Checkpoint(out).weight(MODULE).format == "w8"


def test_force_fills_a_fresh_clone_and_never_writes_through_a_link(capsys, tmp_path, model):
    out = tmp_path / "out"
    fill(tmp_path, "out/.git/HEAD", "elsewhere/a.jinja", "model/tokenizer.json")
    assert quantize(model, out) == 1
    assert quantize(model, out, "--force") == 0
    (out / "tokenizer.json").unlink()
    (out / "tokenizer.json").symlink_to("../elsewhere/a.jinja")
    (out / "additional_chat_templates").symlink_to("../elsewhere")
    assert quantize(model, out, "--force") == 0
    fill(model, "additional_chat_templates/a.jinja")
    assert quantize(model, out, "--force") == 1
    assert "where a folder must go" in capsys.readouterr().err
    assert files_in(tmp_path / "elsewhere") == {"a.jinja": b"elsewhere/a.jinja"}


@pytest.mark.parametrize("out", ["file", "file/out", "missing/out", "dangling"])
def test_a_place_that_cannot_be_written_fails_before_any_work(tmp_path, model, out):
    fill(tmp_path, "file")
    (tmp_path / "dangling").symlink_to("nowhere")
    options = {"zero_points": False, "force": True, "shard_bytes": 10**9}
    with pytest.raises(tn.CheckpointError, match=out):
        _core.quantize_model(
            tn.Checkpoint(model),
            tmp_path / out,
            Formats("w8", None),
            **options,
            progress=pytest.fail,
        )


def test_a_mount_point_is_written_and_a_small_one_refused(tmp_path, model):
    unshare = ["unshare", "--map-root-user", "--mount"]
    (out := tmp_path / "out").mkdir()
    probe = [*unshare, "mount", "-t", "tmpfs", "none", out]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no mount namespaces")
    script = """
        quantize() { "$0" -m turnout quantize "$1" "$2" --format w8 $3 >/dev/null; }
        mount -t tmpfs -o size=512k none "$2" && ! quantize "$@" && ls -A "$2" &&
        mount -t tmpfs -o size=8m none "$2" && mkdir "$2/lost+found" &&
        quantize "$@" && quantize "$@" --force && ls -A "$2"
    """
    words = [*unshare, "sh", "-c", script, sys.executable, model, out]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["config.json", "lost+found", "model.safetensors"]
    assert "the disk has space for" in result.stderr


def test_a_folder_that_exists_is_filled_and_not_swapped(tmp_path, model):
    (out := tmp_path / "out").mkdir()
    fill(out, "lost+found/1")
    inode = out.stat().st_ino
    assert quantize(model, out) == quantize(model, out, "--force") == 0
    assert out.stat().st_ino == inode
    assert sorted(path.name for path in out.iterdir()) == [
        "config.json",
        "lost+found",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [
        (0o755, None, 0o755),
        (0o700, None, 0o700),
        (0o550, None, 0o750),
        (0o755, 0o700, 0o700),
        (0o700, 0o755, 0o700),
    ],
)
def test_a_private_folder_stays_private(tmp_path, model, source, destination, expected):
    out = tmp_path / "out"
    model.chmod(source)
    if destination:
        out.mkdir(destination)
    assert quantize(model, out) == 0
    assert mode_of(out) == expected
    assert {mode_of(file) for file in out.iterdir()} == {source & 0o044 | 0o600}


def test_a_private_file_stays_private(tmp_path, model):
    out = tmp_path / "out"
    fill(model, "tokenizer.model")
    (model / "tokenizer.model").chmod(0o600)
    assert quantize(model, out) == 0
    (out / "model.safetensors").chmod(0o640)
    assert quantize(model, out, "--force", "--shard-mb", "1") == 0
    assert {file.suffix: mode_of(file) for file in out.iterdir()} == {
        ".json": 0o644,
        ".model": 0o600,
        ".safetensors": 0o640,
    }


def signal_midway(monkeypatch, number):
    from rich.progress import Progress

    def update(*_, **__):
        assert signal.getsignal(number) != signal.SIG_DFL, "it would end the tests"
        signal.raise_signal(number)

    monkeypatch.setattr(Progress, "update", update)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1"])
def test_a_signal_leaves_everything_as_it_was(tmp_path, model, monkeypatch, name):
    number = getattr(signal, name)
    assert quantize(model, tmp_path / "old") == 0
    before = files_in(tmp_path), sorted(tmp_path.rglob("*"))
    signal_midway(monkeypatch, number)
    # A background job starts deaf to some of these.
    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    previous = signal.signal(number, usual)
    try:
        assert (
            quantize(model, tmp_path / "new") == quantize(model, tmp_path / "old", "--force") == 130
        )
    finally:
        assert signal.signal(number, previous) == usual
    assert (files_in(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_under_nohup_a_hang_up_changes_nothing(tmp_path, model, monkeypatch):
    signal_midway(monkeypatch, signal.SIGHUP)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert quantize(model, tmp_path / "out") == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_force_finishes_what_a_kill_left_half_replaced(tmp_path, model):
    out = tmp_path / "out"
    fill(out, ".turnout.partial/old/config.json", "model-00002-of-00002.safetensors", "notes")
    assert quantize(model, out, "--force") == 0
    assert set(files_in(out)) == {"config.json", "model.safetensors", "notes"}
