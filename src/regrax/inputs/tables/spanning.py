"""Columns that a wider factor determines, such as schooling beside a dummy for each person.

Of collinear columns a fit gives up the last. That would be some dummy, and would leave schooling
with a coefficient that depends on the people's labels. So such columns are fitted as zeros.
"""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import Array, namespace, updated, where
from regrax.fit.geometry import Geometry
from regrax.inputs.labels import TermGroup
from regrax.linalg.elimination import eliminate

_SAMPLE_ROWS = 500
_ROUNDING = 1e-9


class Relation(NamedTuple):
    """The coefficient at `position` has a column that equals this sum of the others' columns."""

    position: int
    others: tuple[int, ...]
    weights: tuple[float, ...]


def relations(
    X: Array, complete: Array, terms: list[TermGroup], codes: dict[str, Array], intercept: bool
) -> list[Relation]:
    """`codes` are those of the factors, by name."""
    factors = [term for term in terms if term.factors <= codes.keys()]
    candidates: dict[tuple[TermGroup, ...], list[int]] = {}
    for term in terms:
        wider = [x for x in factors if len(x.positions) > len(term.positions)]
        wider = [x for x in wider if not term.factors <= x.factors]
        if any(x.positions > term.positions for x in wider):
            within = tuple(x for x in factors if any(x.factors <= big.factors for big in wider))
            candidates.setdefault(within, []).extend(term.positions)
    rows = np.flatnonzero(complete if candidates else [])
    found = []
    for within, positions in candidates.items():
        labels = [codes[name] for name in {x for term in within for x in term.factors}]
        for some in (rows[:_SAMPLE_ROWS], rows):
            if positions:
                firsts, cells = _cells([x[some] for x in labels])
                values = X[some[:, None], np.subtract(positions, intercept)]
                constant = (values == values[firsts][cells]).all(axis=0)
                positions = np.compress(constant, positions).tolist()
        if positions:
            others = [0] * intercept + [j for term in within for j in term.positions]
            table = np.pad(X[some[firsts]], ((0, 0), (int(intercept), 0)), constant_values=1)
            found += _exact_fits(table, others, positions)
    return found


def _cells(labels: list[Array]) -> tuple[Array, Array]:
    """The first row of each combination of labels, and each row's combination."""
    cells = np.zeros(len(labels[0]), np.int64)
    for codes in labels:
        joint = cells * (int(codes.max()) + 1) + codes
        _, firsts, cells = np.unique(joint, return_index=True, return_inverse=True)
    return firsts, cells


def _exact_fits(table: Array, others: list[int], positions: list[int]) -> list[Relation]:
    columns, targets = table[:, others], table[:, positions]
    gram = columns.T @ columns
    with np.errstate(all="ignore"):
        whitener = eliminate(gram, _ROUNDING * gram.diagonal()).whitener
        weights = np.zeros((len(others), len(positions)))
        for _ in range(2):
            weights += whitener @ (whitener.T @ (columns.T @ (targets - columns @ weights)))
        rounding = np.maximum(_ROUNDING * np.ptp(targets, axis=0), 1e-14 * abs(targets).max(axis=0))
        exact = abs(targets - columns @ weights).max(axis=0) <= rounding
    return [
        Relation(j, tuple(np.compress(real, others).tolist()), tuple(own[real].tolist()))
        for j, own, real, is_exact in zip(
            positions, weights.T, (abs(weights) > rounding).T, exact, strict=True
        )
        if is_exact
    ]


def with_relations(geometry: Geometry, *, found: tuple[Relation, ...]) -> Geometry:
    """The geometry of the true columns, from that of a fit in which some were zeros."""
    xp, p = namespace(geometry), geometry.basis.shape[-1]
    vectors = np.zeros((p, p), geometry.basis.dtype)
    for position, others, weights in found:
        vectors[[position, *others], position] = [1, *np.negative(weights)]
    null = xp.broadcast_to(vectors, geometry.basis.shape)
    if geometry.has_intercept:
        centre = geometry.shift if geometry.origin is None else geometry.shift + geometry.origin
        null = updated(null, (..., 0, slice(None)), vectors[0] + centre @ vectors[1:])
    return geometry._replace(basis=where(vectors.any(axis=0), null, geometry.basis))
