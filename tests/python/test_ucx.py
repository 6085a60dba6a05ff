"""Which UCX gets loaded, and ranks whose UCX differs."""

import os
import subprocess
import sys
from pathlib import Path

import turnout as tn
from ranks import launch, wheels_library

RANK = """
import sys, turnout as tn
uid, rank = bytes.fromhex(sys.argv[1]), int(sys.argv[2])
tn.comm.Communicator(uid, 2, rank, node_id=str(rank)).device_communicator()
"""


def errors_of(*environments):
    """What each of two ranks on nodes of their own prints as it fails."""
    uid = tn.comm.unique_id().hex()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, uid, str(rank)],
            env=os.environ | environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, environment in enumerate(environments)
    ]
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, 1], errors
    return errors


def test_two_nodes_agree_with_gloo_over_the_newest_ucx():
    launch("torchrun", 3, "against_gloo.py", "cpu", "2", TURNOUT_UCX=str(wheels_library()))


def test_too_old_a_system_library_says_how_to_use_the_wheels(tmp_path):
    source = 'extern "C" void ucp_get_version(int* a, int* b, int* c) { *a = *c = 1; *b = 12; }'
    words = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libucp.so.0"]
    subprocess.run(words, input=source, text=True, check=True)
    for error in errors_of({"LD_LIBRARY_PATH": str(tmp_path)}, {}):
        assert "1.12.1" in error
        assert Path(error.partition("TURNOUT_UCX=")[2].strip()).samefile(wheels_library())


def test_ranks_with_other_segment_sizes_are_refused():
    sizes = {"UCX_TCP_TX_SEG_SIZE": "64k", "UCX_TCP_RX_SEG_SIZE": "64k"}
    for error in errors_of({}, sizes):
        assert all(word in error for word in ("CommError", "UCX_TCP_TX_SEG_SIZE", "64k", "unset"))
