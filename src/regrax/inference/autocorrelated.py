"""The Newey-West covariance."""

from regrax.backend.arrays import Array, is_fixed, namespace, sliced, static, where
from regrax.backend.control import scan
from regrax.fit.summary import Summary
from regrax.inference.covariance import Context, Covariance, Dependence, Meat
from regrax.inference.scores import Scores
from regrax.linalg.products import products


def automatic_lags(nobs: Array) -> Array:
    """Newey and West's rule of thumb, which is exactly whole at some n, such as 100."""
    return (4 * (nobs / 100) ** (2 / 9) + 1e-6) // 1


def bartlett(reach: int, lags: Array, like: Array) -> Array:
    """The weight of each distance up to `reach`, halved at 0, which both halves of a meat hold."""
    xp = namespace(lags, like)
    distances = xp.arange(reach + 1, dtype=like.dtype)
    return where(distances == 0, 0.5, xp.maximum(1 - distances / (lags + 1), 0))


@static
class Autocorrelated(Covariance):
    lags: int | None
    # The model's rows, with any that are left out, which bound the lags.
    n: int
    dependence = Dependence.TIME

    def reach(self) -> int:
        if not is_fixed(self.n):
            if self.lags is None:
                raise ValueError("With a symbolic number of rows, NeweyWest needs its lags.")
            return self.lags
        return min(int(automatic_lags(self.n)) if self.lags is None else self.lags, self.n - 1)

    def within(self, n: int) -> "Autocorrelated":
        return Autocorrelated(self.lags, n)

    def sums(self, scores: Scores, summary: Summary) -> Array:
        """Half of the meat: each score's products with its own past."""
        xp, real, reach = namespace(scores, summary), scores.residuals.dtype, self.reach()
        lags = automatic_lags(summary.nobs.astype(real)) if self.lags is None else self.lags
        distances, weights = xp.arange(reach + 1), bartlett(reach, lags, scores.residuals)
        each = scores.basis.values * (scores.weights * scores.residuals)
        history, n = xp.pad(each, ((0, 0), (reach, 0))), each.shape[1]

        def add_lag(total: Array, lag: tuple[Array, Array]) -> tuple[Array, None]:
            return total + lag[1] * sliced(history, reach - lag[0], n, axis=1), None

        smoothed, _ = scan(add_lag, xp.zeros_like(each), (distances, weights), unroll=8)
        return products(each * scores.counts, smoothed)

    def meat(self, sums: Array, context: Context) -> Meat:
        return Meat(sums + sums.T, context.df_resid, context.df_resid)
