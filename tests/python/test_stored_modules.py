"""Pickles and state_dicts that releases wrote open for ever. The scripts in stored/ make them."""

import io
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import turnout as tn
from support import LINEAR, MOE, assert_close

each_release = pytest.mark.parametrize("release", ["0.1.0"])


def stored(release, name):
    return Path(__file__).parent / "stored" / release / name


def unpickled(release, device):
    return torch.load(stored(release, "modules.pt"), map_location=device, weights_only=False)


def check_results(modules, release, device):
    results = load_file(stored(release, "results.safetensors"))
    assert {key.partition(".")[0] for key in results} == set(modules)
    for name, module in modules.items():
        x = results[f"{name}.x"]
        y = module(x.float() if device == "cpu" else x.to(device))
        tolerance = (1e-5, 1e-5) if device == "cpu" else MOE if "moe" in name else LINEAR
        assert_close(y[0] if name.endswith("pair") else y, results[f"{name}.y"], tolerance)


@each_release
def test_a_pickle_gives_its_results(release, device):
    check_results(unpickled(release, device), release, device)


@each_release
def test_a_state_dict_gives_its_results(release, device):
    modules = unpickled(release, device)
    for tensor in (*modules.buffers(), *modules.parameters()):
        tensor.zero_()
    modules.load_state_dict(load_file(stored(release, "state.safetensors")))
    check_results(modules, release, device)


@each_release
def test_a_pickle_opens_in_a_process_that_has_not_imported_turnout(release):
    code = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)))"
    command = [sys.executable, "-c", code, stored(release, "models.pt")]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout == "2\n"


def pickled_again(value):
    """The pickle, and those of Turnout's modules that it names."""
    torch.save(value, file := io.BytesIO())
    code = zipfile.ZipFile(file).read("archive/data.pkl")
    names = {text for op, text, _ in pickletools.genops(code) if op.name == "GLOBAL"}
    file.seek(0)
    return file, {name.split()[0] for name in names if name.startswith("turnout")}


@each_release
def test_whole_models_give_their_logits_and_pickle_under_fixed_names(release):
    old = torch.load(stored(release, "models.pt"), weights_only=False)
    file, named = pickled_again(old)
    assert named == {"turnout.torch", "turnout.hf", "turnout.integrations.hf._pickled"}
    for model, tokens, logits in (*old.values(), *torch.load(file, weights_only=False).values()):
        assert_close(model(tokens).logits, logits, (1e-5, 1e-5))


@each_release
def test_the_public_classes_are_all_that_weights_only_must_allow(release):
    public = (tn.torch.Linear, tn.torch.MoE)
    modules = unpickled(release, "cpu")
    plain = {name: module for name, module in modules.items() if type(module) in public}
    with torch.serialization.safe_globals(public):
        modules.update(torch.load(pickled_again(plain)[0], weights_only=True))
    check_results(modules, release, "cpu")
