"""`adjust_p`."""

from typing import Any

import numpy as np

from regrax.backend.arrays import Array, namespace
from regrax.backend.placement import fetched, is_traced
from regrax.inference.multiplicity import adjusted
from regrax.inputs import checks
from regrax.inputs.precision import Precision, as_numbers
from regrax.runtime.programs import portable
from regrax.runtime.sharding import keeping_shards


def adjust_p(p: Any, method: str, *, axis: int | None = None) -> Array:
    """Adjust p-values for the number of tests. A NaN stays where it is, and is not counted.

    For m tests with sorted p-values p_1 ≤ ... ≤ p_m, each result is capped at 1:

    | method | adjusted p_i | controls |
    |-|-|-|
    | "bonferroni" | m p_i | the family-wise error rate |
    | "holm" | max over j ≤ i of (m - j + 1) p_j | the same, with more power |
    | "bh" | min over j ≥ i of m p_j / j | the false discovery rate, under independence |
    | "by" | "bh" times 1 + 1/2 + ... + 1/m | the false discovery rate, always |

    Args:
        p: p-values of any shape, which the result has too.
        method: One of the above; "bh" is Benjamini-Hochberg and "by" Benjamini-Yekutieli.
        axis: The axis along which each family of tests lies. By default all are one family.

    >>> import numpy as np, regrax as rx
    >>> rx.adjust_p([0.01, np.nan, 0.04, 0.03], "holm").round(3)
    array([0.03,  nan, 0.06, 0.06])
    """
    method = checks.choice("method", method, ("bonferroni", "holm", "bh", "by"))
    p = as_numbers("p", p)
    if not is_traced(p) and np.any(outside := ((seen := fetched(p)) < 0) | (seen > 1)):
        raise ValueError(f"p must lie between 0 and 1, but holds {seen[outside][0]:g}.")
    if axis is not None:
        axis = checks.whole("axis", axis, -p.ndim, p.ndim - 1)
    precision = Precision.of(p)
    return precision.run(
        keeping_shards, _adjusted, p, method=method, axis=axis, real=precision.real
    )


@portable
def _adjusted(p: Array, *, method: str, axis: int | None, real: Any) -> Array:
    xp, values = namespace(p), p.astype(real)
    if axis is None:
        return adjusted(values.ravel(), method=method).reshape(p.shape)[()]
    return xp.moveaxis(adjusted(xp.moveaxis(values, axis, -1), method=method), -1, axis)
