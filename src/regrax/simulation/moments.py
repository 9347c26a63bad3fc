"""Central moments of replicates, which merge exactly and give every Monte Carlo error."""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import Array, blank, divide, namespace, root


class Moments(NamedTuple):
    """Of the finite values: their count, their mean, and sums of powers of deviations from it."""

    count: Array  # type: ignore[assignment]
    mean: Array
    second: Array
    third: Array
    fourth: Array

    @classmethod
    def of(cls, values: Array, axis: int) -> "Moments":
        xp = namespace(values)
        values = xp.moveaxis(values, axis, -1)
        values = np.ascontiguousarray(values, float) if xp is np else values * 1.0
        finite = xp.isfinite(values)
        count = finite.sum(axis=-1).astype(values.dtype)
        mean = divide(xp.where(finite, values, 0).sum(axis=-1), count)
        deviations = xp.where(finite, values - mean[..., None], 0)
        squares = deviations * deviations
        powers = (squares, squares * deviations, squares * squares)
        return cls(count, mean, *(power.sum(axis=-1) for power in powers))

    def about(self, centre: Array) -> tuple[Array, Array, Array]:
        """Sums of the second, third and fourth powers of deviations from `centre`."""
        gap = self.mean - centre
        return (
            self.second + self.count * gap**2,
            self.third + 3 * gap * self.second + self.count * gap**3,
            self.fourth + 4 * gap * self.third + 6 * gap**2 * self.second + self.count * gap**4,
        )

    def merged(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        mean = self.mean + (other.mean - self.mean) * divide(other.count, count)
        sums = zip(self.about(mean), other.about(mean), strict=True)
        return Moments(count, mean, *(a + b for a, b in sums))

    def mean_and_error(self) -> tuple[Array, Array]:
        error = root(divide(self.second, self.count * (self.count - 1)))
        return blank(self.count < 1, self.mean), blank(self.count < 2, error)

    def root_mean_square(self, centre: Array, lost_df: int = 0) -> tuple[Array, Array]:
        """With its error by the delta method."""
        second, _, fourth = self.about(centre)
        value = root(divide(second, self.count - lost_df))
        spread = divide(fourth - divide(second**2, self.count), self.count * (self.count - 1))
        return blank(self.count <= lost_df, value), blank(
            self.count < 2, divide(root(spread), 2 * value)
        )
