"""libnccl.so.2 against NVIDIA's header and library, and under programs that were built for those.

tests/cpp/comm/nccl_test.cpp tests what its functions do.
"""

import ctypes
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ranks import launch
from turnout import _core, cli

LIBRARY = Path(_core.__file__).parent / "lib/turnout/libnccl.so.2"
HEADER = Path(__file__).parents[2] / "include/turnout/nccl/nccl.h"
DECLARED = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
FUNCTIONS = set(re.findall(r"\b(nccl\w+)\(", DECLARED))
PRELOADED = {"LD_PRELOAD": str(LIBRARY), "TURNOUT_NCCL_TIMEOUT": "60", "NCCL_DEBUG": "WARN"}
INVALID_USAGE = 5


@pytest.fixture(scope="module")
def nvidias():
    """The folder of the wheel that PyTorch brings."""
    return Path(*find_spec("nvidia.nccl").submodule_search_locations)


def exports(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True)
    return set(listing.split())


def test_the_header_means_what_nvidias_does(nvidias, tmp_path):
    """One program prints every value, layout and signature that ours declares, under each."""
    enumerators = re.findall(r"^ +(nccl[A-Z]\w+)(?:,| =|$)", DECLARED, re.MULTILINE)
    macros = re.findall(r"#define (NCCL_\w+) +\S", DECLARED)
    macros.remove("NCCL_CONFIG_INITIALIZER")
    body = re.search(r"ncclConfig_v\d+ {(.*?)}", DECLARED, re.DOTALL)[1]
    fields = re.findall(r"(\w+)[,;]", body)
    types = ["ncclUniqueId", "ncclConfig_t", "ncclResult_t", "ncclRedOp_t", "ncclDataType_t"]
    assert (len(FUNCTIONS), len(enumerators), len(fields)) == (31, 34, 17)
    shown = [f"long({name})" for name in (*enumerators, *macros, "NCCL_VERSION(2, 8, 3)")]
    shown += [f"{of}({name})" for name in types for of in ("sizeof", "alignof")]
    shown += [f"typeid({name}).name()" for name in FUNCTIONS]
    for name in fields:
        shown += [f"offsetof(ncclConfig_t, {name})", f"typeid(config.{name}).name()"]
        shown += [f"long(config.{name})"]
    source = "#include <nccl.h>\n#include <cstddef>\n#include <iostream>\n#include <typeinfo>\n"
    source += "int main() { ncclConfig_t config = NCCL_CONFIG_INITIALIZER;"
    source += "".join(f'std::cout << "{each} " << {each} << "\\n";' for each in shown) + "}"
    # All that NVIDIA's header needs of CUDA's.
    (tmp_path / "cuda_fp16.h").touch()
    (tmp_path / "cuda_runtime.h").write_text(
        "#include <stddef.h>\ntypedef struct CUstream_st* cudaStream_t;\n"
    )

    def printed(folder):
        words = ["c++", "-w", f"-I{folder}", f"-I{tmp_path}", "-xc++", "-", "-o", tmp_path / "show"]
        subprocess.run(words, input=source, text=True, check=True)
        return subprocess.check_output([tmp_path / "show"], text=True).splitlines()

    assert printed(HEADER.parent) == printed(nvidias / "include")


def test_it_exports_what_nvidias_does_and_refuses_the_rest_by_name(nvidias):
    theirs, ours = exports(nvidias / "lib/libnccl.so.2"), exports(LIBRARY)
    assert theirs | FUNCTIONS <= ours
    assert {name.removeprefix("p") for name in ours} <= theirs
    library = ctypes.CDLL(str(LIBRARY))
    library.ncclGetLastError.restype = ctypes.c_char_p
    for name in sorted(ours):
        if (plain := name.removeprefix("p")) not in FUNCTIONS:
            result = library[name]()
            assert library.ncclGetLastError(None).decode().startswith(f"{plain}: Turnout does not")
            assert result == INVALID_USAGE or re.match("ncclTeam|ncclLLA2ACalcSlots", plain)


@pytest.mark.parametrize(
    ("variable", "value"), [("TURNOUT_NCCL_DEVICE", "gpu"), ("TURNOUT_NCCL_TIMEOUT", "10s")]
)
def test_a_bad_setting_is_named(variable, value, monkeypatch):
    monkeypatch.setenv("TURNOUT_NCCL_DEVICE", "cpu")
    monkeypatch.setenv(variable, value)
    library = ctypes.CDLL(str(LIBRARY))
    library.ncclGetLastError.restype = ctypes.c_char_p
    assert library.ncclCommInitAll((ctypes.c_void_p * 1)(), 1, None) != 0
    assert f'{variable} is "{value}"' in library.ncclGetLastError(None).decode()


def test_the_command_prints_its_path(capfd):
    assert cli.main(["paths", "nccl"]) == 0
    assert capfd.readouterr().out == f"{LIBRARY}\n"


@pytest.mark.gpu
def test_pytorchs_nccl_back_end_agrees_with_gloo():
    launch("torchrun", 3, "nccl_under_pytorch.py", **PRELOADED)


@pytest.mark.gpu
def test_cupy_drives_three_ranks_from_one_thread():
    if find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")
    words = [sys.executable, Path(__file__).with_name("nccl_under_cupy.py")]
    done = subprocess.run(
        words, env=os.environ | PRELOADED, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "passed" in done.stdout
    assert "rank 1 has aborted" in done.stderr
