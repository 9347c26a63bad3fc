"""Which terms a status is about."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regrax.backend.arrays import Array
from regrax.fit.statistics import Estimate
from regrax.fit.status import Status
from regrax.report.common import listed

_MOST_EXPLAINED = 3


def named(names: Sequence[Any], marked: Array) -> str:
    """The names that are marked, along the last axis, in any model."""
    marked = np.reshape(marked, (-1, len(names))).any(axis=0)
    return listed([names[j] for j in np.flatnonzero(marked).tolist()])


def term_subjects(fit: Estimate, labels: Any, aliased: Array = None) -> dict[Status, str]:
    """For a fit on the host. `aliased` overrides its own, which has any columns left out."""
    aliased = fit.geometry.aliased if aliased is None else aliased
    undefined = named(labels.terms, np.isnan(fit.se) & ~np.isnan(fit.coef))
    found = dict.fromkeys((Status.UNDEFINED_SE, Status.NEGATIVE_VARIANCE), undefined)
    found[Status.ALIASED] = named(labels.terms, aliased)
    if aliased.ndim == 1 and fit.geometry.basis is not None:
        positions = np.flatnonzero(aliased)
        explained = [_relation(fit, labels, j) for j in positions[:_MOST_EXPLAINED]]
        rest = [labels.terms[j] for j in positions[_MOST_EXPLAINED:]]
        found[Status.ALIASED] = "; ".join(explained + [listed(rest)] * bool(rest))
    if not labels.outcomes:
        found |= dict.fromkeys((Status.CONSTANT_Y, Status.PERFECT_FIT), repr(labels.response))
    return found


def _relation(fit: Estimate, labels: Any, position: int) -> str:
    involved = set(np.flatnonzero(fit.geometry.basis[:, position])) - {position}
    names = [x.name for x in labels.term_groups if involved & set(x.positions)]
    how = f"follows from {listed(names)}" if names else "is constant"
    if labels.absorbed:
        how = f"follows from {listed(names) + ' and ' if names else ''}the absorbed effects"
    return f"{labels.terms[position]!r}, which {how}"
