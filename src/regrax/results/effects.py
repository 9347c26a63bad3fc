"""The absorbed effects of a fit: by label, and in predictions."""

from typing import Any

import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.placement import fetched
from regrax.fit.absorb import Effects, predicted
from regrax.fit.statistics import Estimate
from regrax.fit.status import Status, flag
from regrax.inputs import checks
from regrax.inputs.absorbing import new_codes, requested
from regrax.inputs.codes import as_labels
from regrax.inputs.labels import AbsorbedFactor, Labels
from regrax.inputs.precision import computed
from regrax.inputs.tables.frames import Categories, Frame, column_of, is_frame
from regrax.report.common import status_notes
from regrax.report.subjects import named
from regrax.runtime.programs import portable


def by_label(effects: Effects, factors: tuple[AbsorbedFactor, ...]) -> dict[str, dict[Any, Array]]:
    found = {}
    for factor, values in sorted(
        zip(factors, effects.values, strict=True), key=lambda x: x[0].position
    ):
        parts = [
            list(x) if x.dtype.kind in "mM" else x.tolist()
            for x in factor.labels or [np.arange(factor.size)]
        ]
        labels = parts[0] if len(parts) == 1 else zip(*parts, strict=True)
        found[factor.name] = dict(zip(labels, np.moveaxis(fetched(values), -1, 0), strict=False))
    return found


def means(
    fit: Estimate, effects: Effects, labels: Labels, X: Array, table: Any, absorb: Any
) -> Array:
    """At the points X. Their labels are in `absorb`, or else in the `table` that X came from."""
    given = list(requested(None, absorb).values())
    if given and len(given) != len(labels.absorbed):
        raise ValueError(
            f"absorb needs labels for each of the fit's {len(labels.absorbed)} factors."
        )
    frame = Frame(table) if is_frame(table) or isinstance(table, dict) else None
    codes = []
    for factor in labels.absorbed:
        parts = list(given[factor.position].values()) if given else factor.sources
        if len(parts) != len(factor.sources) or any(
            x is None or (isinstance(x, str) and frame is None) for x in parts
        ):
            raise TypeError(f"The new rows need labels for {factor.name!r}: pass them in absorb=.")
        columns = [frame.column(x) if frame and isinstance(x, str) else column_of(x) for x in parts]
        own = [x.labels() if isinstance(x, Categories) else as_labels(x) for x in columns]
        if any(x.shape != X.shape[-2:-1] for x in own):
            raise ValueError(
                f"{factor.name!r} needs one label for each of the {X.shape[-2]} new rows."
            )
        codes.append(new_codes(factor, own))
    mean, is_open, status = computed(_predicted, fit, effects, X, tuple(codes))

    def notes(status: Array) -> list[str]:
        rows = f"row {named(range(X.shape[-2]), fetched(is_open))}"
        return status_notes(status, {Status.NOT_ESTIMABLE: rows})

    checks.warn_about(status, notes)
    return mean


@portable
def _predicted(
    fit: Estimate, effects: Effects, X: Array, codes: tuple[Array, ...]
) -> tuple[Array, ...]:
    mean, is_open = predicted(fit, effects, X, codes)
    return mean, is_open, flag(is_open.any(axis=-1), Status.NOT_ESTIMABLE)
