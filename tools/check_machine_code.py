"""Looks in Hopper cubins for three faults that no compiler warns of.

usage: check_machine_code.py NVDISASM FOLDER
"""

import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?(.*?) ?;")
_INSTRUCTION_BYTES = 16
_CONTROL_SHIFT = 105
# The disassembler takes longer to start than to read a kernel.
_BATCH = 16
_REGISTER = re.compile(r"R(\d+)")
_WIDTHS = {"128": 4, "4": 4, "64": 2, "2": 2, "WIDE": 2, "CS2R": 2}


class Instruction(NamedTuple):
    guarded: bool
    name: str
    operands: list[str]
    control: int  # Its scheduling bits, which no listing shows.

    def scoreboard(self) -> int:
        """The one that says when its result has come, or 7 for none."""
        return self.control >> 5 & 7

    def awaits(self, scoreboard: int) -> bool:
        counted = self.name == "DEPBAR.LE" and self.operands[0] == f"SB{scoreboard}"
        return counted or (self.control >> 11 & 63) >> scoreboard & 1 == 1

    def registers(self, operand: int, width: int) -> frozenset[int]:
        found = _REGISTER.match(self.operands[operand])
        return frozenset(range(int(found[1]), int(found[1]) + width) if found else ())

    def written(self) -> frozenset[int]:
        width = max(_WIDTHS.get(word, 1) for word in self.name.split("."))
        # Some give a predicate first.
        second = self.name.startswith(("SHFL", "LOP3")) and self.operands[0].startswith("P")
        return self.registers(1 if second else 0, width)


def parse(lines: list[str], encoded: bytes) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the place of each by its address."""
    code: list[Instruction] = []
    labels = {}
    for address, guard, name, operands in _LINE.findall("\n".join(lines)):
        labels[hex(int(address, 16))] = len(code)
        start = len(code) * _INSTRUCTION_BYTES
        bits = encoded[start : start + _INSTRUCTION_BYTES]
        control = int.from_bytes(bits, "little") >> _CONTROL_SHIFT
        code.append(Instruction(bool(guard), name, operands.split(", "), control))
    return code, labels


def successors(code: list[Instruction], labels: dict[str, int], place: int) -> Iterator[int]:
    guarded, name, operands, _ = code[place]
    if name.startswith("BRA"):
        yield labels[operands[-1]]
    if guarded or name not in ("BRA", "EXIT") or len(operands) > 1:
        yield place + 1


def overwritten_operands(code: list[Instruction], labels: dict[str, int]) -> Iterator[int]:
    """The writes, on any path, to a register that a wgmma in flight may yet read as A."""
    # Each commit's registers, oldest first, and then those of the next commit so far.
    idle: tuple[frozenset[int], ...] = (frozenset(),)
    paths, seen = [(0, idle)], set()
    while paths:
        place, commits = state = paths.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        _, name, operands, _ = instruction = code[place]
        if name.startswith("HGMMA"):
            commits = (*commits[:-1], commits[-1] | instruction.registers(1, 4))
            commits += idle if operands[-1] == "gsb0" else ()
        elif name == "WARPGROUP.DEPBAR.LE":
            commits = commits[-1 - int(operands[1], 16) :]
        elif any(instruction.written() & registers for registers in commits):
            yield place
        paths += [(after, commits) for after in successors(code, labels, place)]


def early_releases(code: list[Instruction], labels: dict[str, int]) -> Iterator[int]:
    """The arrivals at a barrier, on any path, that may overtake a load from shared memory.

    TMA can then refill the memory before it is read. Loads end in order, so only the last counts.
    A barrier among the block's threads comes after it.
    """
    paths: list[tuple[int, int | None]] = [(0, None)]
    seen = set()
    while paths:
        place, pending = state = paths.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        instruction = code[place]
        is_block_barrier = instruction.name.startswith("BAR.SYNC") and not instruction.guarded
        if pending is not None and (is_block_barrier or instruction.awaits(pending)):
            pending = None
        if instruction.name.startswith("LDS") and instruction.operands[0] != "RZ":
            pending = instruction.scoreboard()
        elif instruction.name.startswith("SYNCS.ARRIVE.TRANS64.A1T0") and pending is not None:
            yield place
        paths += [(after, pending) for after in successors(code, labels, place)]


def faults(listing: list[str], encoded: bytes) -> Iterator[str]:
    code, labels = parse(listing, encoded)
    if not code:
        yield "the listing holds no instructions"
    for place in sorted(set(overwritten_operands(code, labels)))[:1]:
        yield f"instruction {place} overwrites the operand of a wgmma in flight"
    # A wgmma loop frees a stage once its products are done, and is by then reading the next.
    if not any("GMMA" in instruction.name for instruction in code):
        for place in sorted(set(early_releases(code, labels)))[:1]:
            yield f"instruction {place} frees shared memory that is still being read"
    for place, (_, name, operands, _) in enumerate(code):
        if name.startswith("VIMNMX") and "RELU" in name and operands[1].startswith("P"):
            yield f"instruction {place} takes a comparison from a clamp"


def code_of(cubin: Path) -> bytes:
    """Its executable ELF sections."""
    image = cubin.read_bytes()
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", image, 0x28)
    sections = (
        struct.unpack_from("<8xQ8xQQ", image, table + n * entry_bytes) for n in range(count)
    )
    return b"".join(image[start : start + size] for flags, start, size in sections if flags & 4)


def listings(disassembler: str, codes: list[bytes]) -> Iterator[list[str]]:
    with tempfile.NamedTemporaryFile() as joined:
        joined.writelines(codes)
        joined.flush()
        text = subprocess.check_output([disassembler, "--binary", "SM90a", joined.name], text=True)
    lines = filter(_LINE.search, text.splitlines())
    for code in codes:
        yield [next(lines) for _ in range(len(code) // _INSTRUCTION_BYTES)]


def main() -> int:
    disassembler, folder = sys.argv[1:]
    cubins = sorted(Path(folder).glob("*.cubin"))

    def check(start: int) -> list[str]:
        batch = cubins[start : start + _BATCH]
        codes = [code_of(cubin) for cubin in batch]
        return [
            f"{cubin}: {fault}"
            for cubin, code, listing in zip(
                batch, codes, listings(disassembler, codes), strict=True
            )
            for fault in faults(listing, code)
        ]

    with ThreadPoolExecutor() as pool:
        found = [line for lines in pool.map(check, range(0, len(cubins), _BATCH)) for line in lines]
    print(*found, f"machine code: {len(cubins)} kernels, {len(found)} faults", sep="\n")
    return 1 if found or not cubins else 0


if __name__ == "__main__":
    sys.exit(main())
