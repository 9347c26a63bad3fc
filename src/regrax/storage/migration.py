"""Reading the pickles of 0.1.0, whose classes need not exist any more, as today's records."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, BinaryIO

from regrax.storage import allowed, state
from regrax.storage.records import Record

_RESULT = "arrays labels"
_LABELS = "n_columns intercept columns response covariance weighted groups encoding outcomes"

# Each class of 0.1.0: its record, then its fields in order. "old>new" renames a field, and a
# schedule is left out. This describes a release, so it does not follow classes that move.
_CLASSES = {
    "core.arrays.Constant": "constant value",
    "core.chunking.Schedule": "schedule",
    "core.contrasts.Geometry": "geometry shift basis aliased origin",
    "core.contrasts.Robust": "robust_covariance ratio floor blind>undetermined t_df f_df",
    "core.moments.Tally": "row_tally nobs log_weights invalid_weights",
    "core.rows.Data": "data rows x_origin y_origin",
    "core.statistics.Estimate": """estimate coef se t nobs n_predictors rank df_model df_resid
        ss_total ss_regression ss_residual ms_regression ms_residual r2 adj_r2 multiple_r sigma f
        loglik aic bic status level effects geometry robust constant""",
    "inference.hypotheses.Combination": "combination estimate se df status",
    "inference.hypotheses.Statistic": "test_statistic statistic df df_denominator status",
    "inference.hypotheses.TermTests": """term_tests ss df f df_denominator ss_residual df_resid
        status""",
    "inference.residual_tests.Findings": "diagnostic_values results status",
    "inputs.labels.Labels": f"labels {_LABELS}",
    "inputs.labels.TermGroup": "term_group name positions factors",
    "inputs.tables.encoding.Encoding": "encoding formula levels states",
    "inputs.tables.encoding.Levels": "levels variable used idle",
    "inputs.tables.formulas.Formula": "formula responses terms intercept",
    "inputs.tables.formulas.Variable": "variable text computed",
    "many.factor.Factor": "triangular_factor shift triangle tally status",
    "many.scan.Findings": """candidate_tests coef se t df_t nobs df_resid ss_residual sigma
        partial_r2 status""",
    "many.subsets.Source": "subsets_source factor data",
    "report.tables.Report": "report title tables notes",
    "report.tables.Table": "report_table header rows",
    "resampling.blocks.Blocks": "blocks_scheme n length kind",
    "resampling.bootstrap.Jackknifed": "jackknife_arrays estimate values counts status",
    "resampling.bootstrap.Outcome": "bootstrap_arrays estimate replicates n_failed key plan status",
    "resampling.fixed_design.Residual": "residual_scheme layout",
    "resampling.fixed_design.ResidualPlan": "residual_plan rows pool",
    "resampling.fixed_design.Wild": "wild_scheme layout kind",
    "resampling.fixed_design.WildCluster": "wild_cluster_scheme size kind",
    "resampling.intervals.Replicates": "replicates estimate values se value_ses acceleration",
    "resampling.pairs.Bayesian": "bayesian_scheme layout n_strata",
    "resampling.pairs.Pairs": "pairs_scheme layout n_strata",
    "resampling.pairs.Units": "resampled_units slots counts clusters strata",
    "resampling.permutation.PermutationJob": "permutation_job term count draws alternative",
    "resampling.permutation.PermutationOutcome": "permutation_arrays estimate t p p_fwer status",
    "resampling.slots.Layout": "slot_layout size capacity plain is_unrepeated",
    "resampling.slots.Slots": "slots layout total owners ends stratum",
    "resampling.wild_test.Forms": "wild_forms numerators scores own response present factor",
    "resampling.wild_test.WildJob": "wild_job term jackknife draws count enumerated alternative",
    "resampling.wild_test.WildOutcome": "wild_arrays estimate se t p forms key status",
    "results.diagnostics.Diagnostics": f"diagnostics {_RESULT}",
    "results.diagnostics.Influence": f"influence {_RESULT}",
    "results.fit.Fit": f"fit {_RESULT}",
    "results.fit.FitArrays": "fit_arrays estimate n_dropped member",
    "results.hypotheses.Anova": f"anova {_RESULT}",
    "results.hypotheses.Derived": f"derived {_RESULT}",
    "results.hypotheses.Test": f"test {_RESULT}",
    "results.names.BatchLabels": f"batch_labels {_LABELS} names recipe",
    "results.names.Names": "model_names kind values",
    "results.prediction.Prediction": f"prediction {_RESULT}",
    "results.prediction.PredictionArrays": "prediction_arrays mean se df noise status",
    "results.randomised.Described": "test_labels term description job outcomes",
    "results.randomised.PermutationTest": f"permutation_test {_RESULT}",
    "results.randomised.WildTest": f"wild_test {_RESULT}",
    "results.resampled.Bootstrap": f"bootstrap {_RESULT}",
    "results.resampled.Jackknife": f"jackknife {_RESULT}",
    "results.resampled.Resampling": "resampling_labels fit scheme description interval statistic",
    "results.scan.Scan": f"scan {_RESULT}",
    "results.scan.ScanArrays": "scan_arrays tests member",
    "results.simulation.Measure": "measure value mc_error n_failed _study>study name output",
    "results.simulation.Running": "running_summary moments is_indicator",
    "results.simulation.Simulation": "simulation values _running>running _study>study",
    "results.simulation.Study": "study grid n_replicates",
    "results.subsets.Recipe": "subsets_recipe source",
    "results.subsets.Subsets": f"subsets {_RESULT}",
    "simulation.moments.Moments": "replicate_moments count mean second third fourth",
}


class RefusedError(ValueError):
    """The pickle names something that is not allowed, rather than being damaged."""


def read(file: BinaryIO, allow: Iterable[Any] = ()) -> Any:
    return _converted(_Unpickler(file, allow).load())


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, allow: Iterable[Any] = ()) -> None:
        super().__init__(file)
        self.own = {(x.__module__, x.__qualname__): x for x in allow}

    def find_class(self, module: str, name: str) -> Any:
        package, _, path = f"{module}.{name}".partition(".")
        if package == "regrax" and path in _CLASSES:
            return _stand_in(*_CLASSES[path].split())
        found = self.own.get((module, name), allowed.find(module, name))
        if found is None:
            raise RefusedError(
                f"The pickle names {module}.{name}, which is not allowed in a stored result. If "
                "it is your own class or function, pass it to load in allow=."
            )
        return found


def _stand_in(record: str, *fields: str) -> type:
    """A class that collects its fields, from the arguments of a tuple or a dataclass's state."""
    names = {field.split(">")[0]: field.split(">")[-1] for field in fields}

    class StandIn(Record):
        def __new__(cls, *values: Any) -> Any:
            self = super().__new__(cls)
            self.name, self.fields = record, {}
            if values:
                self.__setstate__(dict(zip(names, values, strict=True)))
            # What an experiment returns may lie in a user's class, where no later walk finds it.
            return _converted(self) if "arrays" in names or record == "running_summary" else self

        def __setstate__(self, values: dict[str, Any]) -> None:
            self.fields = {new: values[old] for old, new in names.items()}
            if record == "data":
                origins = {name: self.fields.pop(f"{name}_origin") for name in "xy"}
                self.fields["origins"] = Record("origins", origins)
            if record == "encoding":
                self.fields["states"] = tuple(map(_transform_state, self.fields["states"]))

    return StandIn


def _transform_state(pair: tuple[Any, bytes]) -> tuple[Any, str]:
    return pair[0], state.to_text(_Unpickler(io.BytesIO(pair[1])).load())


def _converted(value: Any) -> Any:
    if isinstance(value, Record):
        return state.restore(*state.state_of(value, keep_objects=True))
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _converted(x)) for key, x in value.items())
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_converted, value))
    return type(value)(map(_converted, value)) if type(value) in (list, tuple) else value
