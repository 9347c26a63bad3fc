"""Absorbing factors from one model, from responses that share a design, or from a batch."""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import Array, blank, constant, divide, leaves, namespace, where
from regrax.backend.control import when
from regrax.backend.placement import free_axes, holds_jax
from regrax.fit.absorb import (
    Chunk,
    Plan,
    Structure,
    Tables,
    level_sums,
    residual_columns,
    structure_of,
)
from regrax.fit.demeaning import level_effects, resolution
from regrax.fit.rows import Data, Model, Origins, Rows
from regrax.fit.status import Status, flag
from regrax.runtime.batching import Batched, map_models
from regrax.runtime.mapping import map_chunks
from regrax.runtime.programs import compiled, driver, portable
from regrax.runtime.reducing import sum_chunks, sum_rows
from regrax.runtime.work import Work, bytes_per_item

Problem = tuple[Data, tuple[Array, ...]]


def absorb_batch(batch: Batched, plan: Plan, model: Model) -> tuple[Data, Tables]:
    (rows, origins), codes = batch.tree
    design = Data(rows._replace(y=None), origins._replace(y=None))
    is_shared = design.is_one_model() and all(x.ndim == 1 for x in codes)
    if is_shared and not (rows.y.ndim > 1 and any(map(free_axes, leaves(batch.tree)))):
        return _absorb(batch.tree, plan, model)
    return map_models(_absorb, batch, plan, model, model_bytes=4 * batch.model_bytes())


@driver
def _absorb(problem: Problem, plan: Plan, model: Model) -> tuple[Data, Tables]:
    """One design and its factors' codes. Any leading axes of y are demeaned together."""
    (rows, origins), codes = problem
    xp, (n, k) = namespace(problem), rows.X.shape
    chunk = Chunk(rows._replace(y=rows.y.reshape(-1, n).T, labels=None), codes)
    size = bytes_per_item(chunk) + plan.dummies * model.real.itemsize
    # Each step starts sums for all the levels, which its rows have to repay.
    work = Work(n, size, efficient_step=max(1024, plan.sizes[0]), portable=True)
    run = portable if work.suits_numpy(problem) else compiled
    found = run(structure_of)(rows._replace(X=rows.X[:, :0], y=None), codes, plan, model)
    if holds_jax(found.keep) or rows.keep is not None or not found.keep.all():
        rows = rows._replace(keep=found.keep)
        chunk = chunk._replace(rows=chunk.rows._replace(keep=found.keep))
    anchor = constant(xp.concatenate([x[found.anchor].astype(model.real) for x in chunk.rows[:2]]))

    whole = own = _effects(chunk, work, anchor, found, Plan(plan.sizes))
    if plan.written_out:
        own = _effects(chunk, work, anchor, found, plan)
    X, Y = map_chunks(
        residual_columns, work._replace(efficient_step=1024), chunk, anchor, own.tables, plan
    )
    squares = sum_rows(_squares, chunk.rows._replace(X=X, y=Y))
    rounding, width = own.squares * resolution(anchor) ** 2 * bool(plan.demeaned), X.shape[1]
    gone = (squares <= rounding) & (squares > 0)
    X, Y = when(gone.any(), lambda: (where(gone[:width], 0, X), where(gone[width:], 0, Y)), (X, Y))

    def of_y(values: Array) -> Array:
        return values.T.reshape(rows.y.shape[:-1] + values.shape[:-1])[()]

    about_mean = own.squares - own.sums * divide(own.sums, found.masses[0].sum())
    absorption = found.absorption._replace(
        status=found.absorption.status
        | flag(~(whole.converged & own.converged), Status.NOT_CONVERGED),
        ss=of_y((about_mean - squares)[width:] * bool(plan.demeaned)),
        ss_rounding=of_y(rounding[width:]),
    )
    within = rows._replace(X=X, y=of_y(Y))
    if plan.needs_leverage:
        weights = 1 if rows.weights is None else rows.kept(rows.weights)
        shares = plan.factors(codes)[0].by_row(divide(1.0, found.masses[0]))
        within = within._replace(labels=(weights * shares,))
    first, *others = (
        blank(~x[:, None], y) for x, y in zip(found.links.occurs, whole.tables, strict=True)
    )
    first = first + (anchor + _joint_origin(origins, rows, model))
    tables = Tables(
        tuple(table[:, :k] for table in (first, *others)),
        tuple(of_y(table[:, k:]) for table in (first, *others)),
        tuple(found.links.sets[0, j] for j in range(1, len(codes))),
        found.n_singletons,
    )
    return Data(within, Origins(absorbed=absorption)), tables


class _Effects(NamedTuple):
    """Those of the demeaned factors on a chunk's columns, with the columns' weighted sums."""

    tables: list[Array]
    converged: Array
    sums: Array
    squares: Array


def _effects(chunk: Chunk, work: Work, anchor: Array, found: Structure, plan: Plan) -> _Effects:
    by_level, sums, squares = sum_chunks(level_sums, work, chunk, anchor, plan)
    if not (chosen := plan.demeaned):
        return _Effects([], np.True_, sums, squares)
    factors = plan.factors(chunk.codes)
    levels = [factors[j] for j in chosen], [found.masses[j] for j in chosen]
    references = [found.links.sets[chosen[0], j][1] for j in chosen[1:]]
    tables, converged = portable(level_effects)(by_level, squares, found.mass, *levels, references)
    return _Effects(tables, converged, sums, squares)


def _squares(rows: Rows) -> Array:
    columns = (rows.masked(x.T) for x in rows[:2])
    return namespace(rows).concatenate([rows.weigh(x * x).sum(axis=1) for x in columns])


def _joint_origin(origins: Origins, rows: Rows, model: Model) -> Array:
    xp, shapes = namespace(origins, rows), (rows.X.shape[1:], rows.y.shape[:-1])
    parts = zip(origins[:2], shapes, strict=True)
    return xp.concatenate(
        [(xp.zeros(shape, model.real) if x is None else x).ravel() for x, shape in parts]
    )
