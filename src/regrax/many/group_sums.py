"""Narrow classical fits of groups, by adding each row's products to its group's sums.

That needs no sorting and no gathering of rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, Attempt, Tree, namespace, updated, where
from regrax.backend.control import scan
from regrax.backend.profile import profile_of
from regrax.fit.moments import JointSums, Scaling, joint_columns, row_tallies
from regrax.fit.rows import Data, Model, Origins, Rows
from regrax.fit.solve import summed_solution
from regrax.fit.statistics import statistics
from regrax.fit.summary import summarise
from regrax.inference.covariance import Method
from regrax.linalg.products import outer_products, symmetric
from regrax.runtime.mapping import map_items
from regrax.runtime.programs import portable
from regrax.runtime.reducing import Plain, sum_chunks
from regrax.runtime.work import Schedule, Work, bytes_per_item

# Past this width, matrix products on gathered rows beat adding products row by row.
_MOST_SUMMED_PREDICTORS = 12
_MOST_TABLE_BYTES = 1 << 25
# A running float32 sum of more rows than this has too few digits.
_MOST_SUMMED_ROWS_IN_FLOAT32 = 512
_ROWS_AT_ONCE = 1024


def can_be_summed(data: Data, codes: Array, count: int, method: Method) -> bool:
    k = data.rows.X.shape[-1]
    small = k <= _MOST_SUMMED_PREDICTORS and _table_bytes(count, k) <= _MOST_TABLE_BYTES
    if not (small and method.covariance is None and data.is_one_model()):
        return False
    wide = method.model.real == np.float64
    return bool(wide or np.bincount(codes).max() <= _MOST_SUMMED_ROWS_IN_FLOAT32)


def _table_bytes(count: int, k: int) -> int:
    return count * (k + 2) * (k + 3) * 4


def summed_attempts(
    data: Data, codes: Array, count: int, model: Model, schedule: Schedule
) -> Attempt:
    rows, row_bytes = data.rows, bytes_per_item(data.rows)
    anchors = _anchors(rows, codes, model, count=count)
    # Each step starts a table of its own, which its rows have to repay.
    step = max(1 << 15, 2 * _table_bytes(count, rows.X.shape[1]) // row_bytes)
    work = Work(len(codes), row_bytes, efficient_step=step)
    sums = sum_chunks(_group_sums, work, (rows, codes), anchors, model)
    work = Work(count, 3 * bytes_per_item(sums), schedule, portable=True)
    return map_items(_from_sums, work, (sums, anchors), data.origins, model)


@portable
def _anchors(rows: Rows, codes: Array, model: Model, *, count: int) -> tuple[Array, Array]:
    """A row that counts from each group, as its shift."""
    xp, counted = namespace(rows), rows.keep if rows.mass() is None else rows.mass() != 0
    places = codes if counted is None else where(counted, codes, count)
    index = updated(xp.zeros(count + 1, np.int32), places, xp.arange(len(codes), dtype=np.int32))
    X, y = (values[index[:-1]].astype(model.real) for values in (rows.X, rows.y))
    return X if model.intercept else xp.zeros_like(X), y


def _group_sums(
    fresh: Array, items: tuple[Rows, Array], anchors: tuple[Array, Array], model: Model
) -> tuple[Array, Array]:
    items = (items[0].keeping(fresh), items[1])
    n = len(items[1])
    size = n if profile_of().launches_kernels else min(n, _ROWS_AT_ONCE)

    def terms(start: Array) -> tuple[Array, tuple[Array, Array]]:
        first = jnp.minimum(start, n - size)
        rows, codes = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), items)
        rows = rows.keeping(jnp.arange(size) >= start - first if n % size else None)
        shift, y_shift = (x.at[codes].get(mode="promise_in_bounds") for x in anchors)
        columns = joint_columns(rows, shift, y_shift, model)
        return codes, (rows.weigh(outer_products(columns)).T, row_tallies(rows, model))

    def add(tables: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        codes, new = terms(start)
        return jax.tree.map(
            lambda table, x: table.at[codes].add(x, mode="promise_in_bounds"), tables, new
        ), None

    empty = jax.tree.map(
        lambda x: jnp.zeros((len(anchors[1]), x.shape[1]), x.dtype), jax.eval_shape(terms, 0)[1]
    )
    return jax.tree.map(Plain, scan(add, empty, jnp.arange(0, n, size))[0])


def _from_sums(group: tuple[Tree, Tree], origins: Origins, model: Model) -> Attempt:
    (pairs, tallies), anchor = group
    solution = summed_solution(JointSums(symmetric(pairs), tallies), Scaling(*anchor), model)
    return solution.attempt(statistics(summarise(solution, model, origins)))
