"""`ols_subsets`."""

from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, namespace
from regrax.backend.placement import fetched, is_traced, require_memory
from regrax.inputs import checks
from regrax.inputs.absorbing import Absorb
from regrax.inputs.labels import Labels
from regrax.inputs.precision import as_numbers
from regrax.inputs.problem import prepare, schedule_of
from regrax.inputs.tables.encoding import Purpose
from regrax.many.factors import factor_of
from regrax.many.subsets import Source, fit_subsets, fit_subsets_briefly, fit_traced_subsets
from regrax.results.fit import FitArrays
from regrax.results.names import BatchLabels
from regrax.results.subsets import Recipe, Subsets
from regrax.runtime.programs import placed_like
from regrax.runtime.sharding import on_shards

_MOST_ENUMERATED_TERMS = 26
_MOST_KEPT_BASIS_BYTES = 1 << 18


def ols_subsets(
    X: Any,
    y: Any,
    masks: Any,
    *,
    absorb: Any = None,
    n_levels: Any = None,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = "classical",
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Subsets:
    """Fit y on X[:, mask] for each mask, from one factor of the data. The result has shape (m,).

    The options are those of `ols`. All models have the same rows, so their criteria compare. A
    robust `cov` takes one more pass over the rows for each model.

    Args:
        X: Predictors, (n, k), or a formula.
        y: The response, (n,), or the formula's frame.
        masks: Booleans, (m, k), or "all" for every subset of the terms, where model i has term j
            if bit j of i is set. Any intercept is in every model.

    >>> import numpy as np, regrax as rx
    >>> X = np.array([[0, 1, 2, 3, 4, 5], [1, 0, 0, 1, 1, 0]]).T
    >>> fit = rx.ols_subsets(X, [1, 3, 2, 5, 4, 7], "all")
    >>> fit.bic.round(2), fit.best("bic").masks
    (array([26.97, 19.3 , 28.59, 20.89]), array([ True, False]))
    """
    if everything := isinstance(masks, str):
        checks.choice("masks", masks, ("all",))
    else:
        masks = as_numbers("masks", masks)
    problem = prepare(
        X,
        y,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        beside=None if everything else masks,
        purpose=Purpose(is_partial=True),
        absorb=Absorb(absorb, n_levels),
    )
    problem.require_one_model("ols_subsets")
    masks = _all_masks(problem.labels) if everything else _checked(masks, problem.labels)
    data, method, run = problem.data, problem.method, problem.run
    factor = problem.precision_for(data.rows).run(on_shards, factor_of, data.rows, method.model)
    problem.report(factor.status)
    source = Source(factor, data if method.covariance else data._replace(rows=None))  # type: ignore[arg-type]
    labels: Labels = problem.labels
    basis_bytes = len(masks) * len(labels.terms) ** 2 * method.model.real.itemsize
    if labels.absorbed:
        levels = sum(factor.size for factor in labels.absorbed)
        require_memory(
            32 * len(masks) * levels, "Pass fewer masks, since each model keeps its effects."
        )
        hidden = (0, 0), (data.rows.X.shape[1] - labels.n_columns, 0)
        with_dummies = namespace(masks).pad(masks, hidden, constant_values=True)
        estimate = run(fit_subsets, with_dummies, source, method, problem.schedule)
    elif basis_bytes <= _MOST_KEPT_BASIS_BYTES or method.covariance:
        estimate = run(fit_subsets, masks, source, method, problem.schedule)
    elif is_traced((source, masks)):
        estimate = run(fit_traced_subsets, masks, source, method, problem.schedule)
    else:
        estimate = run(fit_subsets_briefly, masks, source, method, problem.schedule)
        recipe = Recipe(jax.tree.map(fetched, source), method.model.resolution)
        labels = BatchLabels.of(labels, recipe=recipe)
    dropped = problem.n_dropped(estimate.status.shape)
    fit = Subsets(
        FitArrays(estimate, dropped, placed_like(estimate, masks), problem.effects(estimate)),
        labels,
    )
    problem.report(estimate.status, fit._notes)
    return fit


def _checked(masks: Array, labels: Labels) -> Array:
    k = labels.n_columns
    if masks.ndim != 2 or masks.shape[1] != k or 0 in masks.shape:
        raise ValueError(
            f"masks has shape {masks.shape}, but needs (m, {k}): at least one row, and one column "
            "for each predictor, without the intercept."
        )
    if is_traced(masks):
        return masks != 0
    masks = fetched(masks)
    if masks.dtype != bool and np.any((masks != 0) & (masks != 1)):
        raise ValueError("masks must hold True and False, or 1 and 0, not positions of columns.")
    return masks.astype(bool)


def _all_masks(labels: Labels) -> Array:
    terms = labels.term_groups
    if not 0 < len(terms) <= _MOST_ENUMERATED_TERMS:
        raise ValueError(
            f'masks="all" takes from 1 to {_MOST_ENUMERATED_TERMS} terms, not {len(terms)}. Pass '
            "the masks that you need."
        )
    count = 1 << len(terms)
    require_memory(count * (26 * labels.n_columns + 200), "Pass the masks that you need.")
    bit = np.zeros(labels.n_columns, int)
    for j, term in enumerate(terms):
        bit[np.subtract(term.positions, labels.intercept)] = j
    octets = np.arange(count, dtype="<u4").view(np.uint8).reshape(count, 4)
    return np.unpackbits(octets, axis=1, bitorder="little").view(bool).take(bit, axis=1)
