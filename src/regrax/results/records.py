"""The stored name of each class that a result can hold.

Files outlive the code, so a name never changes, though its class may move or be renamed. A field
is stored under its own name: when one is renamed, keep the stored name in `_FIELDS`, and give a
new field a default.
"""

from regrax.core import arrays, contrasts, moments, rows, statistics
from regrax.inference import hypotheses as tests
from regrax.inference import residual_tests
from regrax.inputs import labels
from regrax.inputs.tables import encoding, formulas
from regrax.many import factor
from regrax.many import scan as scanning
from regrax.many import subsets as subsetting
from regrax.report import tables
from regrax.resampling import (
    blocks,
    bootstrap,
    fixed_design,
    intervals,
    pairs,
    permutation,
    slots,
    wild_test,
)
from regrax.results import (
    diagnostics,
    fit,
    hypotheses,
    names,
    prediction,
    randomised,
    resampled,
    scan,
    simulation,
    subsets,
)
from regrax.simulation.moments import Moments
from regrax.storage.records import register

_CLASSES: dict[str, type] = {
    "anova": hypotheses.Anova,
    "batch_labels": names.BatchLabels,
    "bayesian_scheme": pairs.Bayesian,
    "blocks_scheme": blocks.Blocks,
    "bootstrap": resampled.Bootstrap,
    "bootstrap_arrays": bootstrap.Outcome,
    "candidate_tests": scanning.Findings,
    "combination": tests.Combination,
    "constant": arrays.Constant,
    "data": rows.Data,
    "derived": hypotheses.Derived,
    "diagnostic_values": residual_tests.Findings,
    "diagnostics": diagnostics.Diagnostics,
    "encoding": encoding.Encoding,
    "estimate": statistics.Estimate,
    "fit": fit.Fit,
    "fit_arrays": fit.FitArrays,
    "formula": formulas.Formula,
    "geometry": contrasts.Geometry,
    "influence": diagnostics.Influence,
    "jackknife": resampled.Jackknife,
    "jackknife_arrays": bootstrap.Jackknifed,
    "labels": labels.Labels,
    "levels": encoding.Levels,
    "measure": simulation.Measure,
    "model_names": names.Names,
    "pairs_scheme": pairs.Pairs,
    "permutation_arrays": permutation.PermutationOutcome,
    "permutation_job": permutation.PermutationJob,
    "permutation_test": randomised.PermutationTest,
    "prediction": prediction.Prediction,
    "prediction_arrays": prediction.PredictionArrays,
    "replicate_moments": Moments,
    "replicates": intervals.Replicates,
    "report": tables.Report,
    "report_table": tables.Table,
    "resampled_units": pairs.Units,
    "resampling_labels": resampled.Resampling,
    "residual_plan": fixed_design.ResidualPlan,
    "residual_scheme": fixed_design.Residual,
    "robust_covariance": contrasts.Robust,
    "row_tally": moments.Tally,
    "running_summary": simulation.Running,
    "scan": scan.Scan,
    "scan_arrays": scan.ScanArrays,
    "simulation": simulation.Simulation,
    "slot_layout": slots.Layout,
    "slots": slots.Slots,
    "study": simulation.Study,
    "subsets": subsets.Subsets,
    "subsets_recipe": subsets.Recipe,
    "subsets_source": subsetting.Source,
    "term_group": labels.TermGroup,
    "term_tests": tests.TermTests,
    "test": hypotheses.Test,
    "test_labels": randomised.Described,
    "test_statistic": tests.Statistic,
    "triangular_factor": factor.Factor,
    "variable": formulas.Variable,
    "wild_arrays": wild_test.WildOutcome,
    "wild_cluster_scheme": fixed_design.WildCluster,
    "wild_forms": wild_test.Forms,
    "wild_job": wild_test.WildJob,
    "wild_scheme": fixed_design.Wild,
    "wild_test": randomised.WildTest,
}

# Fields that are stored under another name or, with None, not stored.
_FIELDS: dict[type, dict[str, str | None]] = {
    contrasts.Robust: {"blind": "undetermined"},
    # A schedule may hold a mesh, which belongs to one process.
    permutation.PermutationJob: {"schedule": None},
    wild_test.WildJob: {"schedule": None},
}

register(_CLASSES, _FIELDS)
