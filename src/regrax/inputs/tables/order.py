"""Whether a pandas index shows that the rows are not one series in time order."""

from typing import Any

import numpy as np

from regrax.backend.arrays import Array

_TIMES = ("datetime64", "datetime", "date", "period", "timedelta64", "timedelta")
# Levels with these names are the parts of one time.
_CALENDAR = {"year", "quarter", "month", "week", "day", "date", "hour", "minute", "time"}


def disorder(index: Any, groups: Array = None) -> str:
    """What is wrong with the order, within any groups that these codes give; or nothing."""
    if index is None or len(index) < 2:
        return ""
    levels = [index.get_level_values(j) for j in range(index.nlevels)]
    are_times = [x.dtype.kind in "mM" or x.inferred_type in _TIMES for x in levels]
    if are_times == [False]:
        return ""
    if groups is None and len(levels) == 1 and index.is_monotonic_increasing and index.is_unique:
        return ""
    groups = np.zeros(len(index), int) if groups is None else groups
    order = np.argsort(groups, kind="stable")
    inside = (np.diff(groups[order]) == 0) & (groups[order][1:] >= 0)
    if len(levels) > 1 and {str(name).lower() for name in index.names} <= _CALENDAR:
        if any(level.inferred_type == "string" for level in levels):
            # The names of months do not sort as they come.
            return ""
        levels, are_times = [index], [True]
    steps = [np.diff(level.factorize(sort=True)[0][order])[inside] for level in levels]
    if any(is_time and (step > 0).all() for step, is_time in zip(steps, are_times, strict=True)):
        return ""
    steps = [step for step in steps if step.any()]
    # A few equal times are ordinary, as among trades.
    if len(steps) > 1 or (steps and 2 * np.count_nonzero(steps[0]) < len(steps[0])):
        return "a panel"
    return "out of time order" if steps and steps[0].min() < 0 else ""


def require_time_order(subject: str, index: Any, groups: Array = None, remedy: str = "") -> None:
    if not (problem := disorder(index, groups)):
        return
    remedy = (remedy or "Fit each unit by itself") if problem == "a panel" else "Call .sort_index()"
    raise ValueError(
        f"{subject} depends on the order of the rows, but their index shows that they are "
        f"{problem}. {remedy} or, if they really are one series in order, call .reset_index()."
    )
