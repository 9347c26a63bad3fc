"""The stored name of each class that a result can hold.

Files outlive the code, so a name never changes, though its class may move or be renamed. A field
is stored under its own name. A new one needs a default, and renaming or removing one needs a new
format, to which `storage.state.restore` converts the older ones.
"""

from typing import Any

import jax

from regrax.backend import arrays
from regrax.fit import absorb, factor, geometry, moments, rows, statistics
from regrax.inference import hypotheses as tests
from regrax.inputs import labels
from regrax.inputs.schemes import NAMED, ByRow
from regrax.inputs.tables import encoding, formulas, spanning
from regrax.many import scan as scanning
from regrax.many import subsets as subsetting
from regrax.many.diagnostics import Diagnosed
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
from regrax.storage.state import from_text, to_text

_CLASSES: dict[str, type] = {
    "absorbed_effects": absorb.Effects,
    "absorbed_factor": labels.AbsorbedFactor,
    "anova": hypotheses.Anova,
    "batch_labels": names.BatchLabels,
    "blocks_scheme": blocks.Blocks,
    "bootstrap": resampled.Bootstrap,
    "bootstrap_arrays": bootstrap.Outcome,
    "candidate_tests": scanning.CandidateTests,
    "combination": tests.Combination,
    "constant": arrays.Constant,
    "data": rows.Data,
    "derived": hypotheses.Derived,
    "diagnostic_values": Diagnosed,
    "diagnostics": diagnostics.Diagnostics,
    "encoding": encoding.Encoding,
    "estimate": statistics.Estimate,
    "fit": fit.Fit,
    "fit_arrays": fit.FitArrays,
    "formula": formulas.Formula,
    "geometry": geometry.Geometry,
    "influence": diagnostics.Influence,
    "jackknife": resampled.Jackknife,
    "jackknife_arrays": bootstrap.Jackknifed,
    "labels": labels.Labels,
    "levels": encoding.Levels,
    "measure": simulation.Measure,
    "model_names": names.Names,
    "origins": rows.Origins,
    "pairs_scheme": pairs.Pairs,
    "permutation_arrays": permutation.PermutationOutcome,
    "permutation_job": permutation.PermutationJob,
    "permutation_test": randomised.PermutationTest,
    "prediction": prediction.Prediction,
    "prediction_arrays": prediction.PredictionArrays,
    "relation": spanning.Relation,
    "replicate_moments": Moments,
    "replicates": intervals.Replicates,
    "report": tables.Report,
    "report_table": tables.Table,
    "resampled_units": pairs.Units,
    "resampling_labels": resampled.Resampling,
    "residual_plan": fixed_design.ResidualPlan,
    "robust_covariance": geometry.Robust,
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

_BY_ROW = {f"{name}_scheme": x.scheme for name, x in NAMED.items() if isinstance(x, ByRow)}

register(_CLASSES | _BY_ROW)


def _register_for_export(name: str, cls: Any) -> None:
    """Lets `jax.export` serialise a function that takes or returns results."""
    name = f"regrax.{name}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    elif jax.tree_util.is_tree_node(cls):
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda labels: to_text(labels).encode(),
            deserialize_auxdata=lambda text: from_text(text.decode()),
        )


for _name, _class in (_CLASSES | _BY_ROW).items():
    _register_for_export(_name, _class)
