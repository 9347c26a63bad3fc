"""HC0 to HC3: each kind is only a weight on the squared residuals."""

from regrax.backend.arrays import Array, divide, namespace, static, where
from regrax.backend.control import unless_needless
from regrax.fit.summary import Summary
from regrax.inference.covariance import Context, Covariance, Meat
from regrax.inference.scores import Scores, leverage_margin


@static
class Heteroskedastic(Covariance):
    kind: str
    # Whether each row's label is its leverage in an absorbed factor.
    absorbs: bool = False

    def sums(self, scores: Scores, summary: Summary) -> tuple[Array, Array]:
        squares = scores.counts * (scores.weights * scores.residuals) ** 2
        if self.kind in ("HC0", "HC1"):
            return scores.basis.gram(squares), None
        slack = 1 - scores.leverage() - (scores.labels[0] if self.absorbs else 0)
        alone = slack <= leverage_margin(scores.error)
        inflation = where(alone, 0, 1 / where(alone, 1, slack))
        meat = scores.basis.gram(squares * (inflation if self.kind == "HC2" else inflation**2))
        lone, nothing = where(alone, scores.counts * scores.weights, 0), namespace(meat).zeros_like
        return meat, unless_needless(
            (lone > 0).any(), lambda: scores.basis.gram(lone), nothing(meat)
        )

    def meat(self, sums: tuple[Array, Array], context: Context) -> Meat:
        (matrix, undetermined), df = sums, context.df_resid
        if self.kind == "HC1":
            matrix = matrix * divide(context.summary.nobs.astype(df.dtype), df)
        return Meat(matrix, df, df, undetermined)
