import io

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import regrax as rx
from regrax import plots

RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=30), r"cost $\bad$": RNG.normal(size=30), "y": RNG.normal(size=30)}
DATA["y"][[4, 9]] = np.nan, 8


@pytest.fixture
def ax():
    figure = Figure((3, 2), 40)
    yield figure.subplots()
    # Text that matplotlib cannot set fails only when it is drawn.
    figure.savefig(io.BytesIO(), format="png")


def points(ax):
    return next(line for line in ax.lines if line.get_marker() == "o").get_data()


@pytest.fixture(scope="module")
def rows():
    return rx.influence(DATA, "y")


def test_each_diagnostic_shows_its_measures(rows):
    axes = plots.diagnostics(rows, axes=Figure().subplots(2, 2), row_labels=range(100, 130)).ravel()
    assert_allclose(points(axes[0]), [rows.fitted, rows.residuals])
    assert_allclose(points(axes[2]), [rows.fitted, abs(rows.standardized) ** 0.5])
    assert_allclose(points(axes[3]), [rows.leverage, rows.standardized])
    ranks = stats.rankdata(rows.standardized, nan_policy="omit")
    assert_allclose(points(axes[1]), [stats.norm.ppf((ranks - 0.5) / 29), rows.standardized])
    assert [ax.texts[0].get_text() for ax in axes] == ["109"] * 4


def test_contours_have_the_cooks_distance_that_they_claim(rows, ax):
    plots.leverage(rows, ax=ax)
    h, residual = next(x for x in ax.lines if x.get_label() == "Cook's distance 0.5").get_data()
    assert_allclose((residual**2 * h / (3 * (1 - h)))[h == h], 0.5)


def test_coefficients_are_matched_by_name(ax):
    full, small = rx.ols(DATA, "y"), rx.ols("y ~ x", DATA)
    plots.coefficients({"full": full, "small": small}, level=0.9, ax=ax)
    assert_allclose(points(ax)[0], full.coef[1:])
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], full.conf_int(0.9)[1:])
    assert_allclose(ax.lines[-1].get_xdata(), [small.coef[1], np.nan])
    assert [text.get_text() for text in ax.get_legend().texts] == ["full", "small"]


def test_the_histogram_holds_the_resamples_and_marks_the_interval(ax):
    result = rx.bootstrap(DATA, "y", key=0, n_resamples=400, interval="percentile")
    plots.bootstrap(result, "x", ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == 400
    marks = [line.get_xdata()[0] for line in ax.lines]
    assert_allclose(marks, [result.estimate[1], *result.conf_int()[1]])


def test_rolling_shows_one_term_over_time(ax):
    fit, days = rx.ols_rolling(DATA, "y", 10), np.arange(30).astype("M8[D]")
    plots.rolling(fit, "x", times=days, ax=ax)
    assert_allclose(ax.lines[-1].get_ydata(), fit.coef[:, 1])
    band = np.concatenate([path.vertices[:, 1] for path in ax.collections[0].get_paths()])
    assert band.max() == np.nanmax(fit.conf_int()[:, 1])


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_pandas_index_names_the_windows(ax, zone):
    days = pd.date_range("2024-01-01", periods=30, tz=zone)
    fit = rx.ols_rolling(pd.DataFrame(DATA).set_index(days), "y", 10)
    assert list(pd.to_datetime(plots.rolling(fit[5:], ax=ax).lines[-1].get_xdata())) == list(
        days[5:]
    )
    assert list(fit.to_frame(terms="x").end) == list(days)
    assert_allclose(fit.named("2024-01-20").coef, fit.coef[19])
    assert "ends at 2024-01-30" in fit[-1].summary()


def test_power_and_coverage_run_along_the_longest_parameter(ax):
    def experiment(key, scale, shift):
        z = shift + scale * jax.random.normal(key)
        ends = np.array([-1.96, 1.96])
        return {"rejects": z > 1.645, "interval": z + ends, "wider": z + 2 * ends}

    grid = {"scale": [1.0, 2.0], "shift": [2.0, 0.0, 1.0]}
    study = rx.simulate(experiment, key=0, n_replicates=200, grid=grid)
    plots.power(study, "rejects", ax=ax)
    assert [curve.get_label() for curve in ax.containers] == ["scale = 1.0", "scale = 2.0"]
    rates = study.rejection_rate("rejects").value
    assert_allclose(
        np.array(ax.containers[1][0].get_data(), float), [[0, 1, 2], rates[1, [1, 2, 0]]]
    )
    ax = plots.coverage(study, "interval", truth="shift", x="scale", ax=Figure().subplots())
    covered = study.coverage("interval", truth="shift").value
    assert_allclose(np.array(ax.containers[2][0].get_ydata(), float), covered[:, 2])
    names = ["interval", "wider"]
    ax = plots.coverage(study, names, truth="shift", ax=Figure().subplots())
    assert [x.get_label() for x in ax.containers[:2]] == [f"scale = 1.0, {x}" for x in names]
    both = study.coverage(names, truth="shift").value
    assert_allclose(both, np.stack([covered, study.coverage("wider", truth="shift").value], -1))
    with pytest.raises(ValueError, match="differ in shape or type"):
        study.mean(["rejects", "interval"])


def test_the_wrong_result_is_named():
    fit = rx.ols(DATA, "y")
    for plot, message in (
        (plots.diagnostics, "rx.influence"),
        (plots.bootstrap, "rx.bootstrap"),
        (plots.rolling, "rx.ols_rolling"),
        (plots.power, "rx.simulate"),
    ):
        with pytest.raises(TypeError, match=message):
            plot(fit)
    with pytest.raises(ValueError, match="pick it from the batch"):
        plots.coefficients(rx.ols_rolling(DATA, "y", 10))
