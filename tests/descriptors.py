"""Find the wgmma instructions of a binary whose descriptors ptxas has computed from garbage.

A descriptor is two words: an address in shared memory, and a constant. This follows the moves,
spills and additions that lead to each, in the order of the listing.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from typing import NamedTuple

from triton import knobs

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)\s*([^;]*);")
_REGISTER, _PREDICATE = re.compile(r"U?R\d+"), re.compile(r"!?U?P[T\d]")


class Word(NamedTuple):
    """A number, plus the results of some instructions that are not followed."""

    origins: frozenset = frozenset()
    number: int = 0


def _listing(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    for address, opcode, operands in _INSTRUCTION.findall(text):
        operands = operands.strip().replace(".reuse", "").split(", ")
        yield address, opcode, [each for each in operands if not _PREDICATE.fullmatch(each)]


def _after(register, count):
    return re.sub(r"\d+", lambda number: str(int(number[0]) + count), register)


class _Machine:
    def __init__(self):
        self.words = defaultdict(lambda: Word(frozenset({"unset"})))

    def read(self, operand, part=0):
        if _REGISTER.fullmatch(operand):
            return self.words[_after(operand, part)]
        if re.fullmatch(r"-?0x\w+", operand):
            return Word(number=0 if part else int(operand, 16))
        return Word() if operand.endswith("RZ") else Word(frozenset({"other"}))

    def _result(self, opcode, sources, part):
        if opcode.startswith("LDL"):
            return self.words[self._stack_slot(sources[0], part)]
        is_move = opcode in ("UMOV", "MOV", "R2UR", "CS2R") or sources[:2] == ["RZ", "RZ"]
        is_sum = opcode.startswith(("UIADD3", "IADD3", "VIADD"))
        if not (is_move or is_sum) or any(re.match(r"[-~]U?R", each) for each in sources):
            return Word(frozenset({opcode.partition(".")[0]}))
        origins, numbers = zip(*(self.read(source, part) for source in sources))
        return Word(frozenset().union(*origins), sum(numbers) % 2**32)

    def _stack_slot(self, address, part):
        return int(address.strip("[]").partition("+")[2] or "0", 16) + 4 * part

    def execute(self, opcode, target, *sources):
        parts = range(4 if ".128" in opcode else 2 if re.search(r"\.64|WIDE|CS2R", opcode) else 1)
        if opcode.startswith("STL"):
            self.words |= {self._stack_slot(target, p): self.read(sources[0], p) for p in parts}
        elif _REGISTER.fullmatch(target):
            self.words |= {_after(target, p): self._result(opcode, list(sources), p) for p in parts}


def lost_descriptors(cubin):
    """The addresses of those instructions."""
    machine, lost = _Machine(), []
    for address, opcode, operands in _listing(cubin):
        if "GMMA" in opcode:
            first = re.search(r"gdesc\[(UR\d+)\]", "".join(operands))[1]
            # The left operand has none if it is in registers.
            parts = (1, 3) if operands[1].startswith("gdesc") else (3,)
            constants = (machine.read(first, part) for part in parts)
            if any(word.number and word.origins for word in constants):
                lost.append(address)
        elif len(operands) > 1:
            machine.execute(opcode, *operands)
    return lost
