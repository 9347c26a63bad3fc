"""What all plots share: axes, plain text and reference lines."""

from typing import Any, TypeAlias

from regrax.inputs.extras import require

Axes: TypeAlias = Any

GUIDE = {"color": "0.45", "linewidth": 0.9, "linestyle": "--", "zorder": 1}


def axes_for(ax: Axes, title: str, x: str = "", y: str = "") -> Axes:
    if ax is None:
        ax = require("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
    ax.set(title=plain(title), xlabel=plain(x), ylabel=plain(y))
    return ax


def plain(name: Any) -> str:
    """Text that matplotlib shows as it is, where it would read two dollar signs as mathematics."""
    return str(name).replace("$", r"\$")


def one_model(result: Any, needed: str, maker: str) -> Any:
    """The result with NumPy arrays, if it has the `needed` attribute and is no batch."""
    if not hasattr(type(result), needed):
        raise TypeError(f"This plot takes the result of {maker}, not {type(result).__name__}.")
    if result.shape:
        raise ValueError(f"This plot shows one model; pick it from the batch of {result.shape}.")
    return result._on_host()
