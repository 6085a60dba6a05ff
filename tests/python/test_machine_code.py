"""tools/check_machine_code.py, on the shape of each fault that it is there for."""

import runpy
from pathlib import Path

import pytest

faults = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_machine_code.py"))["faults"]


def loop_with(instruction):
    lines = [
        instruction,
        "HGMMA.64x32x16.F32.BF16 R24, R48, gdesc[UR12], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        "HGMMA.64x32x16.F32.BF16 R24, R52, gdesc[UR4], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        "@P1 BRA 0x0",
        "EXIT",
    ]
    return listing(lines)


def listing(lines):
    return [f"/*{16 * n:04x}*/ {line} ;" for n, line in enumerate(lines)]


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        ("LDS.128 R48, [R10]", None),
        ("LDS.128 R52, [R10]", "overwrites"),
        ("LOP3.LUT R55, R16, 0x60, RZ, 0x3c, !PT", "overwrites"),
        ("VIMNMX.RELU R8, R31, 0x8, PT", None),
        ("VIMNMX.RELU R8, P0, P0, R31, 0x8, PT", "clamp"),
    ],
)
def test_only_the_faults_are_found(instruction, fault):
    found = list(faults(loop_with(instruction), b""))
    assert [fault in line for line in found] == [True] if fault else not found


@pytest.mark.parametrize(("awaited", "wrong"), [(2, False), (3, True)])
def test_a_release_must_follow_its_loads(awaited, wrong):
    lines = ["LDS.64 R6, [R5]", "FMUL R8, R6, R9", "SYNCS.ARRIVE.TRANS64.A1T0 RZ, [R4], RZ", "EXIT"]
    controls = [2 << 110, 1 << 116 + awaited, 0, 0]
    encoded = b"".join(bits.to_bytes(16, "little") for bits in controls)
    assert any("still being read" in line for line in faults(listing(lines), encoded)) == wrong
