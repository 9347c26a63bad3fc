"""A reader for the text of a compiled XLA program."""

import math
import re
from typing import NamedTuple

_HEADING = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(")
_ASSIGNMENT = re.compile(r" +(?:ROOT )?%(\S+) = (.+?) ([a-z][-a-z]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")


class Shape(NamedTuple):
    bits: int
    dimensions: tuple[int, ...]

    @property
    def cells(self) -> int:
        return math.prod(self.dimensions)

    @property
    def bytes(self) -> int:
        return self.cells * self.bits // 8


class Instruction(NamedTuple):
    opcode: str
    outputs: list[Shape]
    operands: list[str]
    # Everything after the operands.
    settings: str

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.outputs)

    def setting(self, pattern: str) -> str:
        """The pattern's first group, or nothing."""
        return next(iter(re.findall(pattern, self.settings)), "")

    def callees(self, *keys: str) -> list[str]:
        """The computations that are named under any of the keys."""
        found = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*|\S+)", self.settings)
        return re.findall(r"%([-.\w]+)", " ".join(found))


Computation = dict[str, Instruction]


def computations(text: str) -> dict[str, Computation]:
    """By name. The program's own is also under "ENTRY"."""
    program: dict[str, Computation] = {}
    current: Computation = {}
    for line in text.splitlines():
        if heading := _HEADING.match(line):
            current = program[heading["name"]] = {}
            if heading["entry"]:
                program["ENTRY"] = current
        elif assignment := _ASSIGNMENT.fullmatch(line):
            name, types, opcode, arguments, settings = assignment.groups()
            operands = re.findall(r"%([-.\w]+)", arguments)
            outputs = [
                Shape(int(bits or 8), tuple(map(int, filter(None, sizes.split(",")))))
                for _, bits, sizes in _ARRAY.findall(types)
            ]
            if opcode == "fusion-start":
                # An asynchronous kernel repeats its inputs' types, and ends with a handle.
                opcode, outputs = "fusion", outputs[len(operands) : -1]
            current[name] = Instruction(opcode, outputs, operands, settings)
    return program
