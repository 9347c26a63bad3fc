"""Multiple linear regression with its full statistics, in JAX."""

from regrax.calls.bootstrap import bootstrap, jackknife
from regrax.calls.comparison import side_by_side
from regrax.calls.diagnostics import diagnose, influence
from regrax.calls.load import load
from regrax.calls.many import ols_groups, ols_outcomes, ols_rolling
from regrax.calls.multiplicity import adjust_p
from regrax.calls.ols import f_test, ols
from regrax.calls.randomised import permutation_test, wild_test
from regrax.calls.scan import ols_scan
from regrax.calls.simulate import simulate
from regrax.calls.stream import ols_stream
from regrax.calls.subsets import ols_subsets
from regrax.fit.status import Status
from regrax.inputs.checks import RegraxWarning
from regrax.inputs.covariances import Cluster, DriscollKraay, NeweyWest
from regrax.inputs.schemes import Blocks, Pairs, Wild
from regrax.report.tables import Report
from regrax.results.diagnostics import Diagnostics, Influence
from regrax.results.fit import Fit
from regrax.results.hypotheses import Anova, Derived, Test
from regrax.results.prediction import Prediction
from regrax.results.randomised import PermutationTest, WildTest
from regrax.results.resampled import Bootstrap, Jackknife
from regrax.results.scan import Scan
from regrax.results.simulation import Measure, Simulation
from regrax.results.subsets import Subsets
from regrax.storage.state import restore as _restore  # noqa: F401  (every pickle names it)

__version__ = "0.1.0"

__all__ = [
    "Anova",
    "Blocks",
    "Bootstrap",
    "Cluster",
    "Derived",
    "Diagnostics",
    "DriscollKraay",
    "Fit",
    "Influence",
    "Jackknife",
    "Measure",
    "NeweyWest",
    "Pairs",
    "PermutationTest",
    "Prediction",
    "RegraxWarning",
    "Report",
    "Scan",
    "Simulation",
    "Status",
    "Subsets",
    "Test",
    "Wild",
    "WildTest",
    "adjust_p",
    "bootstrap",
    "diagnose",
    "f_test",
    "influence",
    "jackknife",
    "load",
    "ols",
    "ols_groups",
    "ols_outcomes",
    "ols_rolling",
    "ols_scan",
    "ols_stream",
    "ols_subsets",
    "permutation_test",
    "side_by_side",
    "simulate",
    "wild_test",
]
