"""Launches, waits and bytes of a compiled program, and a model of its time.

The counts are of a run on well-behaved data: a branch takes its cheaper side, and a loop of
unknown length turns once. No card has checked the model.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.h100.hlo import Computation, Instruction

# The first two follow the H100's data sheet, and the others are guesses.
BYTES_PER_SECOND = 3e12
PRODUCT_FLOPS_PER_SECOND = 5e13
OTHER_OPERATIONS_PER_SECOND = 1.6e13
ATOMICS_PER_SECOND = 1e11
SECONDS_PER_LAUNCH = 3e-6
SECONDS_PER_WAIT = 1.5e-5

_NO_KERNEL = re.compile(
    r"parameter|constant|bitcast|(get-)?tuple(-element)?|opt-barrier|after-all|add-dependency"
    r"|(partition|replica)-id|.*-done"
)
_NO_ARITHMETIC = re.compile(
    r"broadcast|concatenate|copy|iota|pad|reshape|transpose|(dynamic-(update-)?)?slice"
)


class Event(NamedTuple):
    """A kernel or a wait for the host, and how often it happens."""

    name: str
    seconds: float
    bytes: int = 0
    times: int = 1

    @property
    def is_wait(self) -> bool:
        return self.name == "wait"


class Counts(NamedTuple):
    launches: int
    waits: int
    bytes: int
    seconds: float

    @classmethod
    def of(cls, events: list[Event]) -> "Counts":
        waits = sum(event.times for event in events if event.is_wait)
        return cls(
            sum(event.times for event in events) - waits,
            waits,
            sum(event.times * event.bytes for event in events),
            sum(event.times * event.seconds for event in events),
        )


_WAIT = Event("wait", SECONDS_PER_WAIT)


def events(program: dict[str, Computation], name: str = "ENTRY") -> Iterator[Event]:
    for step in program[name].values():
        if step.opcode == "while":
            turns = step.setting(r'known_trip_count":\{"n":"(\d+)')
            for event in events(program, *step.callees("body")):
                yield event._replace(times=event.times * int(turns or 1))
            yield from [] if turns else [_WAIT]
        elif step.opcode == "conditional":
            sides = step.callees("branch_computations", "true_computation", "false_computation")
            runs = [list(events(program, side)) for side in sides]
            yield from [_WAIT, *min(runs, key=lambda run: Counts.of(run).seconds)]
        elif step.opcode in ("call", "async-start"):
            yield from events(program, *step.callees("to_apply", "calls"))
        elif step.opcode == "fusion":
            yield _fused_kernel(step, program[step.callees("calls")[0]])
        elif not _NO_KERNEL.fullmatch(step.opcode):
            yield _library_kernel(step, program[name])


def _launch(step: Instruction, moved: int, *other_limits: float) -> Event:
    """A kernel takes as long as its scarcest resource."""
    source = step.setting(r'op_name="([^"]*)').rpartition("/")[2] or step.opcode
    name = f"{source} {list(step.outputs[0].dimensions) if step.outputs else ''}"
    return Event(name, SECONDS_PER_LAUNCH + max(moved / BYTES_PER_SECOND, *other_limits), moved)


def _product_seconds(step: Instruction, around: Computation) -> float:
    summed = re.findall(r"\d+", step.setting(r'lhs_contracting_dim\w*"?[=:][{[]([^]}]*)'))
    left = around[step.operands[0]].outputs[0].dimensions
    terms = math.prod(left[int(axis)] for axis in summed)
    return 2 * step.outputs[0].cells * terms / PRODUCT_FLOPS_PER_SECOND


def _library_kernel(step: Instruction, around: Computation) -> Event:
    read = sum(around[name].bytes for name in step.operands)
    if "contracting_dim" not in step.settings:
        return _launch(step, read + step.bytes, 0)
    # A product's other output is only workspace.
    return _launch(step, read + step.outputs[0].bytes, _product_seconds(step, around))


def _fused_kernel(step: Instruction, body: Computation) -> Event:
    moved, products, arithmetic, atomics = step.bytes, 0.0, 0, 0
    for name, part in body.items():
        inputs = [body[operand].outputs[0] for operand in part.operands]
        if part.opcode == "parameter":
            moved += _read(name, body)
        elif part.opcode == "dynamic-update-slice" and part.bytes <= step.bytes:
            # It works in place, and writes only the update.
            moved += inputs[1].bytes - part.bytes
        elif part.opcode == "dot":
            products += _product_seconds(part, body)
        elif part.opcode == "scatter":
            atomics += inputs[-1].cells
        elif not (_NO_KERNEL.fullmatch(part.opcode) or _NO_ARITHMETIC.fullmatch(part.opcode)):
            arithmetic += max(
                x.cells for x in (inputs if part.opcode == "reduce" else part.outputs)
            )
    limits = products, arithmetic / OTHER_OPERATIONS_PER_SECOND, atomics / ATOMICS_PER_SECOND
    return _launch(step, max(moved, 0), *limits)


def _read(name: str, body: Computation) -> int:
    """How much of one input a fused kernel reads, which is never more than all of it."""
    whole, total = body[name].bytes, 0
    for own_name, user in body.items():
        if user.operands[:1] != [name]:
            total += whole * (name in user.operands)
        elif user.opcode == "bitcast":
            total += _read(own_name, body)
        elif user.opcode in ("slice", "dynamic-slice", "gather"):
            # What is picked out may itself be read only in part, unless it is an output.
            total += _read(own_name, body) or user.bytes
        elif user.opcode != "dynamic-update-slice":
            total += whole
    return min(whole, total)
