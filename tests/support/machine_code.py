"""Reads a cubin: its resources, its tensor-core loop, and races on Hopper's operands."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton

LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;")
REGISTER = re.compile(r"R(\d+)(\.reuse)?")
# Their first operand, where it is a register, is read.
READERS = ("ST", "BAR", "WARPSYNC", "R2UR", "R2P", "HGMMA", "CALL", "RET", "BRX")


class Instruction(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    operands: list[str]

    @property
    def family(self):
        return self.opcode.partition(".")[0]

    @property
    def target(self):
        return int(self.operands[-1].split()[-1], 16) if self.family == "BRA" else None

    @property
    def falls_through(self):
        if self.family == "BRA":
            return self.guarded or len(self.operands) > 1 or ".DIV" in self.opcode
        return self.guarded or self.family not in ("EXIT", "RET")

    @property
    def lent(self):
        """The registers that a tensor core goes on reading after this instruction."""
        return registers(self.operands[1], 4) if self.family == "HGMMA" else frozenset()

    @property
    def written(self):
        if self.opcode.startswith(READERS):
            return frozenset()
        suffixes = set(self.opcode.split(".")[1:])
        count = 2 if suffixes & {"64", "WIDE"} or self.family == "CS2R" else 1
        if self.family == "LDSM":
            count = 4 if "4" in suffixes else 2 if "2" in suffixes else 1
        # A shuffle or a logical op names its predicate first.
        place = self.family in ("SHFL", "LOP3") and self.operands[0].startswith("P")
        return registers(self.operands[place], 4 if "128" in suffixes else count)


def registers(operand, count):
    first = REGISTER.fullmatch(operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def parse(listing):
    return [
        Instruction(int(address, 16), bool(guard), opcode, re.split(r",\s*", operands))
        for address, guard, opcode, operands in LINE.findall(listing)
    ]


def races(code):
    """Writes, on any path, to a register that an unfinished HGMMA reads (triton-lang/triton#9433).

    HGMMAs finish in groups. `gsb0` closes one, and a DEPBAR waits for all but the newest few.
    """
    place = {instruction.address: index for index, instruction in enumerate(code)}
    found, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        state = index, groups = paths.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        instruction, (*closed, still_open) = code[index], groups
        if any(instruction.written & group for group in groups):
            found.add(instruction.address)
        if instruction.family == "HGMMA":
            groups = (*closed[-8:], still_open | instruction.lent)
            groups += (frozenset(),) * ("gsb0" in instruction.operands)
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands[-1], 16) :]
        if instruction.target is not None:
            paths.append((place[instruction.target], groups))
        if instruction.falls_through:
            paths.append((index + 1, groups))
    return sorted(found)


def main_loop(code):
    """The longest loop that holds an HGMMA."""
    loops = [
        [each for each in code if branch.target <= each.address <= branch.address]
        for branch in code
        if branch.target is not None and branch.target < branch.address
    ]
    on_tensor_cores = (loop for loop in loops if any(each.family == "HGMMA" for each in loop))
    return max(on_tensor_cores, key=len, default=[])


def dump(cubin, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output(
            [tool, *options, file.name], text=True, stderr=subprocess.DEVNULL
        )


def resources(cubin):
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", dump(cubin, "-res-usage")))
    return {"registers": int(usage["REG"]), "spilled": int(usage["STACK"])}


def audit(cubin):
    code = parse(dump(cubin, "-sass"))
    loop = main_loop(code)
    products = sum(each.family == "HGMMA" for each in loop)
    from_registers = sum(bool(each.lent) for each in code)
    return {
        "opcodes": dict(Counter(each.opcode for each in code)),
        "per_hgmma": len(loop) / products if products else None,
        "from_registers": from_registers,
        "races": len(races(code)) if from_registers else 0,
    }
