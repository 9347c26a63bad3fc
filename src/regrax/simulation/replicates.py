"""Tracing an experiment once, and running its replicates through the chunking driver."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Constant, Tree
from regrax.backend.profile import profile_of
from regrax.runtime.mapping import map_chunks
from regrax.runtime.work import Schedule, Work

# A round is what the host handles at once: short enough for progress, and small in memory.
_BLOCKS_PER_ROUND = 32
_BYTES_PER_ROUND = 1 << 25
# An operation needs its operands and its result at the same time.
_LIVE_ARRAYS = 3
# A call back to Python, which an experiment may hold, costs as much as a few hundred small fits.
_STEP_WITH_CALLBACKS = 1024


@dataclass(frozen=True, eq=False)
class Program:
    """An experiment as a jaxpr of its closed-over arrays, a key's words and its parameters."""

    jaxpr: Any
    shapes: Tree
    working_bytes: int
    calls_back: bool
    # `vmap` over rbg keys draws from the first alone, so such replicates run one at a time.
    sequential: bool

    def work(self, count: int, schedule: Schedule) -> Work:
        return Work(
            count, self.working_bytes, schedule, _STEP_WITH_CALLBACKS if self.calls_back else 1
        )

    @property
    def result_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes))


def traced(
    experiment: Callable[..., Tree], key_kind: Any, words: Array, parameters: dict[str, Array]
) -> tuple[Program, list[Array]]:
    def replicate(words: Array, index: Array, parameters: dict[str, Array]) -> Tree:
        key = jax.random.fold_in(jax.random.wrap_key_data(words, impl=key_kind), index)
        return jax.tree.map(jnp.asarray, experiment(key, **parameters))

    arguments = (words, np.uint32(0), parameters)
    closed, shapes = jax.make_jaxpr(replicate, return_shape=True)(*arguments)
    equations = list(_equations(closed.jaxpr))
    arrays = [
        v.aval for equation in equations for v in equation.outvars if hasattr(v.aval, "dtype")
    ]
    size = _LIVE_ARRAYS * max((x.size * x.dtype.itemsize for x in arrays), default=1)
    calls_back = any("callback" in equation.primitive.name for equation in equations)
    sequential = any("rbg" in x.dtype.name for x in arrays)
    return Program(closed.jaxpr, shapes, size, calls_back, sequential), list(closed.consts)


def _equations(jaxpr: Any) -> Iterator[Any]:
    # Imported here because it would add a third to the time of `import regrax`.
    from jax.extend.core import jaxprs_in_params

    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _chunk(
    indices: Array,
    _items: None,
    program: Constant,
    captured: list[Array],
    words: Array,
    first: Array,
    parameters: dict[str, Array],
) -> list[Array]:
    def one(index: Array) -> list[Array]:
        arguments = jax.tree.leaves((words, first + index, parameters))
        return jax.core.eval_jaxpr(program.value.jaxpr, captured, *arguments)

    return jax.lax.map(one, indices) if program.value.sequential else jax.vmap(one)(indices)


def run(
    program: Program,
    captured: list[Array],
    words: Array,
    parameters: dict[str, Array],
    span: range,
    schedule: Schedule,
) -> list[Array]:
    """The leaves of the results of the replicates in `span`."""
    work = program.work(len(span), replace(schedule, progress=False))
    shared = (Constant(program), captured, words, np.uint32(span.start), parameters)
    return map_chunks(_chunk, work, None, *shared)


def rounds(program: Program, count: int, schedule: Schedule) -> Iterator[range]:
    """Spans of one length, so that they share compiled code; the last may run past `count`."""
    devices = 1 if schedule.mesh is None else schedule.mesh.size
    block = program.work(count, schedule).block(profile_of()) * devices
    longest = min(
        _BLOCKS_PER_ROUND * block, max(block, _BYTES_PER_ROUND // max(program.result_bytes, 1))
    )
    length = -(-count // -(-count // longest))
    return (range(start, start + length) for start in range(0, count, length))
