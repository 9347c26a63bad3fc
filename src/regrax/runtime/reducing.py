"""Sums over items, with compensation for rounding. Their kernels are all in the array namespace."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Constant, Tree, is_fixed, namespace
from regrax.backend.placement import auto_shards, is_traced
from regrax.backend.profile import profile_of
from regrax.backend.varying import program_of
from regrax.fit.rows import Rows
from regrax.linalg import doubled
from regrax.runtime.feeding import Feed, in_pieces, part_of
from regrax.runtime.threads import in_order
from regrax.runtime.work import Cover, Work, bytes_per_item, round_up

# No profile cuts work as short as this, so a small fit need not ask.
_NEVER_CUT_BYTES = 1 << 16
# A longer table of sums, as by cluster, has so few terms in each that they need no compensation.
_MOST_COMPENSATED_ROWS = 1 << 13


def row_work(rows: Rows, least_step: int = 0) -> Work:
    n, k = rows.X.shape
    return Work(n, bytes_per_item(rows), efficient_step=max(least_step, 1024, 8 * k), portable=True)


def sum_rows(function: Callable[..., Tree], rows: Rows, *shared: Tree) -> Tree:
    """The `Reduce` of a model's rows: add up `function(chunk, *shared)` over chunks of them."""
    n = rows.X.shape[0]
    if is_fixed(n) and n <= 1024 and rows.X.nbytes <= _NEVER_CUT_BYTES:
        return function(rows, *shared)
    return sum_chunks(_of_fresh_rows, row_work(rows), rows, Constant(function), *shared)


def _of_fresh_rows(fresh: Array, rows: Rows, function: Constant, *shared: Tree) -> Tree:
    return function.value(rows.keeping(fresh), *shared)


def sum_items(function: Callable[..., Tree], items: Tree, *shared: Tree) -> Tree:
    """`sum_chunks`, for a function whose temporaries are a few times its items."""
    work = Work(jax.tree.leaves(items)[0].shape[0], 4 * bytes_per_item(items), portable=True)
    return sum_chunks(function, work, items, *shared)


def sum_chunks(
    function: Callable[..., Tree], work: Work, items: Tree, *shared: Tree, halo: int = 0
) -> Tree:
    """Add up `function(fresh, chunk, *shared)` over chunks of `items`' first axis.

    Chunks may overlap, so that all have one shape, and always do by `halo` items. `fresh` is
    None or marks the items that no earlier chunk has counted.
    """
    profile, count = profile_of((items, shared)), work.count
    step = max(min(work.step(profile), max(work.efficient_step, profile.longest_sum)), 4 * halo)
    constants: dict[str, Any] = {"function": function, "step": step, "halo": halo}
    if is_traced((items, shared)):
        with program_of((items, shared)):
            return _rounded(_sum_by_shard(items, shared, count, constants))
    if work.suits_numpy((items, shared)):
        return _sum_in_numpy(items, shared, count, **constants)

    threads, size = work.threads(profile), max(step, work.block(profile))
    if count <= 8 * threads * size:
        # A short sum is shared out evenly. Long ones all have blocks of one size, and so one code.
        size = -(-count // round_up(-(-count // size), threads))
    feed = Feed(_sum_block, items, shared, profile)
    size = count if feed.upload() else min(round_up(size, step), count)
    blocks = Cover(count, size, min(halo, size - 1))

    def run(place: tuple[int, int]) -> Tree:
        return feed.run(np.int32(place[1]), place[0], size, size=size, **constants)

    return _total(in_order(run, zip(blocks.starts, blocks.repeats, strict=True), threads))


def _sum_by_shard(items: Tree, shared: Tree, count: int, constants: dict[str, Any]) -> Tree:
    """Steps stay within the pieces into which a mesh may cut the items, so only sums travel."""
    shards = 1 if constants["halo"] else auto_shards(items, count)

    def own_sums(piece: Tree) -> Tree:
        return _sum_block(None, piece, shared, size=count // shards, **constants)

    def joined(node: Tree) -> Tree:
        if type(node) is doubled.Doubled:
            return doubled.Doubled(
                *(_Sum(*doubled.total(doubled.Doubled(*part), 0)) for part in node)
            )
        return node.sum(axis=0, dtype=node.dtype)

    if shards == 1:
        return own_sums(items)
    sums = jax.vmap(own_sums)(in_pieces(items, shards))
    return jax.tree.map(joined, sums, is_leaf=lambda node: type(node) is doubled.Doubled)


def _sum_in_numpy(
    items: Tree, shared: Tree, count: int, *, function: Callable[..., Tree], step: int, halo: int
) -> Tree:
    def term(start: int) -> Tree:
        first = max(start - halo, 0)
        chunk = jax.tree.map(lambda leaf: leaf[first : start + step], items)
        fresh = np.arange(first, min(start + step, count)) >= start if first < start else None
        return function(fresh, chunk, *shared)

    with np.errstate(all="ignore"):
        if count <= step:
            return function(None, items, *shared)
        return _total(_widened(term(start)) for start in range(0, count, step))


def _sum_block(
    repeated: Array,
    items: Tree,
    shared: Tree,
    *,
    function: Callable[..., Tree],
    size: int,
    step: int,
    halo: int,
) -> Tree:
    if is_fixed(size) and size <= step:
        fresh = None if repeated is None else jnp.arange(size) >= repeated
        return _widened(function(fresh, part_of(items, 0, size), *shared))
    steps = Cover.evenly(size, step, halo)

    def term(at: tuple[Array, Array], chunk: Tree) -> Tree:
        if repeated is None and not steps.overlaps:
            return _widened(function(None, chunk, *shared))
        start, stale = (x.astype(np.int32) for x in at)
        stale = stale if repeated is None else jnp.maximum(stale, repeated - start)
        return _widened(function(jnp.arange(steps.length) >= stale, chunk, *shared))

    start = jnp.zeros((), np.uint32)
    shapes = jax.eval_shape(term, (start, start), part_of(items, start, steps.length))
    zero = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    return steps.scan(lambda total, *args: (_add(total, term(*args)), None), zero, items)[0]


class Plain(NamedTuple):
    """Marks a large term that is itself a long running sum, and so not worth compensating."""

    value: Array

    def rounded(self) -> Array:
        return self.value


class _Sum(doubled.Doubled):
    """A running total, as opposed to a `Doubled` that is part of a term."""


def _widened(terms: Tree) -> Tree:
    def widened(term: Tree) -> Tree:
        if isinstance(term, Plain):
            return term
        is_table = (
            is_fixed(*np.shape(term)) and np.ndim(term) and len(term) > _MOST_COMPENSATED_ROWS
        )
        return Plain(term) if is_table else _Sum(term, namespace(term).zeros_like(term))

    return jax.tree.map(widened, terms, is_leaf=_is_sum)


def _is_sum(node: Any) -> bool:
    return isinstance(node, _Sum | Plain)


def _add(totals: Tree, terms: Tree) -> Tree:
    def add(a: Tree, b: Tree) -> Tree:
        return Plain(a.value + b.value) if isinstance(a, Plain) else _Sum(*doubled.add(a, b))

    return jax.tree.map(add, totals, terms, is_leaf=_is_sum)


def _rounded(totals: Tree) -> Tree:
    return jax.tree.map(lambda total: total.rounded(), totals, is_leaf=_is_sum)


def _total(terms: Iterable[Tree]) -> Tree:
    with np.errstate(all="ignore"):
        return _rounded(functools.reduce(_add, terms))
