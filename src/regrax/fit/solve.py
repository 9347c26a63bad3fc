"""The one solve from a Gram matrix. It says whether it has converged, and never retries."""

from typing import NamedTuple

from regrax.backend.arrays import Array, Attempt, Tree, namespace
from regrax.fit.design import Design, design_of
from regrax.fit.moments import JointSums, Moments, Scaling
from regrax.fit.response import Response, response_of
from regrax.fit.rows import Model, Reduce, Rows


class Solution(NamedTuple):
    design: Design
    response: Response

    @property
    def converged(self) -> Array:
        return self.design.converged & self.response.converged

    def attempt(self, result: Tree) -> Attempt:
        """A `result` of this solution, trusted as far as the solution is."""
        return Attempt(result, self.converged)

    def flagged(self, status: Array) -> "Solution":
        return self._replace(design=self.design._replace(status=self.design.status | status))


def gram_solution(moments: Moments, scaling: Scaling, model: Model) -> Solution:
    design = design_of(scaling.shift, moments.gram, moments.tally, model)
    return Solution(design, response_of(design, design.transform, moments.response, scaling, model))


def summed_solution(sums: JointSums, scaling: Scaling, model: Model) -> Solution:
    """For sums that were not added up by a pass over the model's own rows."""
    design, response = gram_solution(sums.moments(model), scaling, model)
    converged = design.converged & design.tally.is_exact()
    return Solution(design._replace(converged=converged), response)


def first_pass(rows: Rows, model: Model, reduce: Reduce) -> Solution:
    shift, y_shift = rows.anchor(model.real)
    scaling = Scaling(shift if model.intercept else namespace(shift).zeros_like(shift), y_shift)
    return gram_solution(reduce(Moments.of, rows, scaling, model), scaling, model)
