"""The one fallback: what a quick kernel does not trust is done again by an exact one.

On concrete data the exact kernel is compiled only if some result needs it. Under a trace it is
always compiled, and runs only then.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Attempt, Tree, is_fixed, namespace
from regrax.backend.control import when
from regrax.backend.placement import fetched, is_traced
from regrax.backend.profile import profile_of
from regrax.runtime.feeding import taken
from regrax.runtime.mapping import Results, map_items
from regrax.runtime.programs import portable
from regrax.runtime.work import Schedule, Work, bucket, bytes_per_item, round_up

# Under a trace the items are redone in at most this many groups, of which most are skipped.
_MOST_GROUPS = 64
_FEWEST_TOGETHER = 4
_SLAB_BYTES = 1 << 25


def fallback(
    attempt: Attempt,
    redo: Callable[..., Tree],
    prepare: Callable[[], tuple[Tree, ...]] = tuple,
    *,
    concrete: bool = False,
) -> Tree:
    """The attempt's result, with `redo(positions, *prepare())` wherever it is not trusted.

    The items lie along the first axis. A single item has no axis, and `redo` no positions. If
    the positions set shapes, and so must be `concrete`, a trace redoes all the items or none.
    """
    result, trusted = attempt
    if not is_traced(trusted):
        trusted = fetched(trusted)
    if trusted.ndim == 0:
        return when(~trusted, lambda: redo(*prepare()), result)
    if is_traced(trusted) and concrete:
        return when(~trusted.all(), lambda: redo(np.arange(len(trusted)), *prepare()), result)
    if is_traced(trusted):
        return when(~trusted.all(), lambda: _revisited(attempt, redo, prepare()), result)
    if trusted.all():
        return result
    positions = np.flatnonzero(~trusted)
    return placed(result, positions, redo(positions, *prepare()))


def _revisited(attempt: Attempt, redo: Callable[..., Tree], prepared: tuple[Tree, ...]) -> Tree:
    """Untrusted items are sorted to the front, so that the cost follows their number."""
    (result, trusted), count = attempt, attempt.trusted.shape[0]
    size = _MOST_GROUPS
    if is_fixed(count):
        size = min(count, max(_FEWEST_TOGETHER, -(-count // _MOST_GROUPS)))
    order = jnp.argsort(trusted).astype(np.int32)

    # Without this, a derivative would keep room for the temporaries of every group.
    @jax.checkpoint
    def group(positions: Array) -> Tree:
        old, kept = taken((result, trusted), positions)
        new = when(~kept.all(), lambda: redo(positions, *prepared), old)
        return jax.vmap(lambda keep, *pair: jax.tree.map(_chooser(keep), *pair))(kept, old, new)

    places = jnp.arange(-(-count // size))[:, None] * size + np.arange(size)
    groups = jax.lax.map(group, order.take(places, mode="clip"))
    flat = jax.tree.map(lambda x: x.reshape(x.shape[0] * size, *x.shape[2:]), groups)
    return taken(flat, jnp.argsort(order))


def _chooser(keep: Array) -> Callable[[Array, Array], Array]:
    return lambda old, new: jnp.where(keep, old, new)


@portable
def placed(whole: Tree, positions: Array, part: Tree) -> Tree:
    """`whole`, with `part` at the positions. Host arrays are overwritten where they can be."""

    def place(target: Array, values: Array) -> Array:
        if namespace(target, values) is jnp:
            return target.at[positions].set(values)
        target = np.require(target, requirements="W")
        target[positions] = values
        return target

    return jax.tree.map(place, whole, part)


def map_at(
    positions: Array, function: Callable[..., Tree], work: Work, items: Tree, *shared: Tree
) -> Tree:
    """`map_items` at some positions. All numbers of them share two compiled programs."""
    count, indices = len(positions), positions.astype(np.uint32)

    def at(chosen: Array) -> Tree:
        return chosen if items is None else taken(items, chosen)

    few = Work(count, work.item_bytes, portable=work.portable)
    if few.suits_a_loop((positions, items, shared)):
        return map_items(function, few, at(indices), *shared)
    profile, efficient = profile_of(), max(work.efficient_step, _FEWEST_TOGETHER)
    step = Work(count, work.item_bytes, efficient_step=efficient).step(profile)
    if is_fixed(work.count):
        step = min(step, bucket(work.count) if work.open_ended else work.count)
    some = Work(count, work.item_bytes, Schedule(step), steps_per_block=8)
    if is_traced((positions, items, shared)):
        return map_items(function, some, at(indices), *shared)
    # Positions are repeated to fill a block for each thread or, if they are few, a step.
    unit = some.block(profile) * some.threads(profile)
    if count < 2 * unit:
        some, unit = some._replace(steps_per_block=1), step
    slab, results = round_up(1 + _SLAB_BYTES // (1 + bytes_per_item(items)), unit), Results(count)
    for start in range(0, count, slab):
        chosen = indices[start : start + slab]
        padded = np.resize(chosen, round_up(len(chosen), unit))
        found = map_items(function, some._replace(count=len(padded)), at(padded), *shared)
        results.store(start, _leading(found, count=len(chosen)))
    return results.joined()


@portable
def _leading(items: Tree, *, count: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:count], items)


def map_attempts(
    quick: Callable[..., Attempt], exact: Callable[..., Any], work: Work, items: Tree, *shared: Tree
) -> Tree:
    """`map_items` of `quick`, and of `exact` for the items whose attempts are not trusted."""
    attempts = map_items(quick, work, items, *shared)
    return fallback(attempts, lambda positions: map_at(positions, exact, work, items, *shared))
