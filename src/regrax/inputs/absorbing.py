"""The `absorb` option: factors whose effects are taken out, and how each call takes them out."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.placement import fetched, is_traced
from regrax.fit.absorb import Plan
from regrax.fit.demeaning import resolution
from regrax.fit.levels import Factor, is_nested
from regrax.fit.rows import Model, Rows
from regrax.inference.clustered import Clustered
from regrax.inference.covariance import Method
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.inputs import checks
from regrax.inputs.codes import Coding, coded, distinct_labels, intersection
from regrax.inputs.covariances import require_room
from regrax.inputs.labels import AbsorbedFactor
from regrax.inputs.tables.formulas import absorbed_terms
from regrax.inputs.tables.frames import name_of
from regrax.inputs.tables.transforms import keys_of

MOST_DUMMIES, _MOST_DUMMY_CELLS = 2000, 1 << 28


class Absorb(NamedTuple):
    """What the user asked for, and what the call needs."""

    factors: Any = None
    n_levels: Any = None
    # Whether the call resamples, and if it draws whole clusters, the name of their labels.
    resamples: bool = False
    clusters: str | None = None
    # Whether the call brings predictors of its own.
    adds_columns: bool = False


def requested(X: Any, factors: Any) -> dict[str, dict[str, Any]]:
    """For each factor by name, the labellings that it combines, under their names in messages."""
    written = absorbed_terms(X) if isinstance(X, str) else ()
    given = () if factors is None else factors if isinstance(factors, tuple) else (factors,)
    found: dict[str, dict[str, Any]] = {}
    for j, factor in enumerate((*written, *given)):
        parts: Any = factor if isinstance(factor, tuple) else (factor,)
        parts = [
            x for part in parts for x in (part.split(":") if isinstance(part, str) else [part])
        ]
        if not parts or any(np.isscalar(x) and not isinstance(x, str) for x in parts):
            raise TypeError("absorb takes labels for each row, a column name, or a tuple of those.")
        names = [x if isinstance(x, str) else name_of(x) or f"factor{j + 1}" for x in parts]
        name = ":".join(dict.fromkeys(names))
        name += f" {j + 1}" * (name in found)
        found[name] = {f"absorb[{j}]" + f"[{i}]" * (len(parts) > 1): x for i, x in enumerate(parts)}
    return found


def factors_of(
    wanted: dict[str, dict[str, Any]],
    n_levels: Any,
    columns: dict[str, Array],
    levels: Mapping[str, Array],
    rows: Rows,
) -> tuple[tuple[AbsorbedFactor, ...], tuple[Array, ...]]:
    """The factors and their codes, those with the most levels first."""
    bounds = n_levels if isinstance(n_levels, tuple) else (n_levels,) * len(wanted)
    if len(bounds) != len(wanted):
        raise ValueError(
            f"n_levels needs one number for each of the {len(wanted)} absorbed factors."
        )
    found: list[tuple[AbsorbedFactor, Array]] = []
    for (name, parts), bound in zip(wanted.items(), bounds, strict=True):
        if bound is None and is_traced([columns[x] for x in parts]):
            raise ValueError("Traced labels in absorb need their number: pass n_levels as well.")
        bound = None if bound is None else checks.whole("n_levels", bound)
        codings = [coded(x, columns[x], bound, rows.keep) for x in parts]
        joint = functools.reduce(functools.partial(_combined, bound=bound), codings)
        labels = None
        if not is_traced(joint.codes):
            labels = tuple(
                _labels(x, joint, levels.get(part)) for part, x in zip(parts, codings, strict=True)
            )
        sources = tuple(x if isinstance(x, str) else name_of(x) for x in parts.values())
        factor = AbsorbedFactor(name, len(found), max(joint.count, 1), sources, labels)
        found.append((factor, joint.codes))
    found.sort(key=lambda pair: -pair[0].size)
    return tuple(x for x, _ in found), tuple(x for _, x in found)


def _combined(first: Coding, second: Coding, bound: int | None) -> Coding:
    both = intersection(first, second)
    return coded("absorb", both.codes, bound) if is_traced(both.codes) else both


def _labels(part: Coding, joint: Coding, texts: Array) -> Array:
    """One part's label for each level of the combination."""
    labels = part.labels if texts is None else texts[part.labels.astype(int)]
    if part is joint:
        return labels
    own = np.zeros(joint.count, np.intp)
    own[joint.codes] = part.codes
    return labels[own]


def planned(
    factors: tuple[AbsorbedFactor, ...],
    codes: tuple[Array, ...],
    rows: Rows,
    method: Method,
    asked: Absorb,
    resampled: Array,
) -> tuple[Plan, Method]:
    """Factors are demeaned wherever that is exact, and the others get dummies that stay hidden.

    `resampled` holds the codes of the clusters that the call draws, if it draws any.
    """
    covariance, sizes = method.covariance, tuple(x.size for x in factors)
    ways = covariance.ways if isinstance(covariance, Clustered) else 0
    needs_leverage = isinstance(covariance, Heteroskedastic) and covariance.kind in ("HC2", "HC3")
    demeaned, reason = set(range(len(sizes))), ""
    if asked.resamples or (isinstance(covariance, Clustered) and covariance.needs_grams):
        clusters = resampled if asked.resamples else rows.labels[0]
        demeaned = {
            j
            for j in demeaned
            if not needs_leverage and _is_nested(codes[j], sizes[j], clusters, rows)
        }
        reason = "Resampling" if asked.resamples else f"{covariance.kind}"  # type: ignore[union-attr]
        reason += " needs dummies for factors that are not nested in its clusters"
    elif needs_leverage:
        demeaned, reason = {0}, "HC2 and HC3 need dummies for all factors but the largest"
        covariance = dataclasses.replace(covariance, absorbs=True)  # type: ignore[type-var]
    written_out = tuple(j for j in range(len(sizes)) if j not in demeaned)
    plan, (n, k) = (
        Plan(sizes, written_out, ways, needs_leverage and bool(demeaned)),
        rows.X.shape[-2:],
    )
    if plan.dummies > MOST_DUMMIES or plan.dummies * n > _MOST_DUMMY_CELLS:
        raise ValueError(
            f"{reason}: {checks.listed([factors[j].name for j in written_out])} would need "
            f"{plan.dummies:,} for {n:,} rows, past the limit of {MOST_DUMMIES:,} dummies or "
            f'{_MOST_DUMMY_CELLS:,} cells. Cluster by {factors[0].name!r}, or use cov="HC1" or CR1.'
        )
    model = method.model
    if isinstance(covariance, Clustered):
        require_room(covariance, plan.dummies + k)
    error = 2 * max(resolution(np.zeros((), model.real)), 1e-9) * bool(demeaned)
    stored = tuple(max(x, error) for x in (0.0,) * plan.dummies + (model.resolution or (0.0,) * k))
    hidden = plan.dummies + plan.has_intercept
    return plan, Method(
        Model(plan.has_intercept, model.real, stored if any(stored) else (), hidden), covariance
    )


def _is_nested(codes: Array, size: int, clusters: Array, rows: Rows) -> bool:
    """Whether that is known to be so, which it is not of traced labels or of a batch of them."""
    if clusters is None or is_traced((codes, clusters)) or max(codes.ndim, clusters.ndim) > 1:
        return False
    known = rows.keep is not None and not is_traced(rows.keep)
    present = (
        fetched(rows.keep).reshape(-1, len(codes)).any(axis=0)
        if known
        else np.ones(len(codes), bool)
    )
    return bool(is_nested(Factor(codes, size), clusters, present))


def new_codes(factor: AbsorbedFactor, parts: list[Array]) -> Array:
    """Codes of new labels among the fit's levels, with -1 for a missing one."""
    if factor.labels is None:
        raise ValueError(
            f"The labels of {factor.name!r} were traced, so new ones cannot be matched."
        )
    codings = [distinct_labels(x) for x in parts]
    known = np.logical_and.reduce([x.codes >= 0 for x in codings])
    cells, places = np.unique(
        np.column_stack([x.codes for x in codings])[known], axis=0, return_inverse=True
    )
    position = {level: j for j, level in enumerate(zip(*map(keys_of, factor.labels), strict=True))}
    levels = zip(
        *(keys_of(x.labels[own]) for x, own in zip(codings, cells.T, strict=True)), strict=True
    )
    codes = np.full(len(known), -1, np.int32)
    codes[known] = np.array([position.get(level, -2) for level in levels], np.int32)[places.ravel()]
    if codes.min(initial=0) == -2:
        row = int(codes.argmin())
        level = ":".join(str(x[row]) for x in parts)
        raise ValueError(
            f"The fit never saw, in {factor.name!r}, the level {level!r}, which is in row {row}."
        )
    return codes
