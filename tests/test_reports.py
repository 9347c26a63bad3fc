"""Summaries show everything, stay short for a batch, and keep users' text as text."""

import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from samples import flagged, regression

import regrax as rx
from regrax.report.common import digest
from regrax.report.tables import table

X, y = regression(0)
HOSTILE = "<b>&|a_$x$\\input{f}%\nz"


def test_a_summary_shows_every_statistic():
    expected, words = reference.fit(X, y), rx.ols(X, y).summary(0.9).split()
    values = [getattr(expected, name) for name in ("coef", "se", "t", "p", *reference.PER_MODEL)]
    values += [expected.conf_int(0.9), expected.f_critical(0.1)]
    assert {f"{x:.6g}" for value in values for x in np.ravel(value)} <= set(words)
    assert f"{expected.t_critical(0.1):.6g}." in words


def test_a_summary_names_trouble():
    with flagged():
        assert "ALIASED for 'x3', which follows from 'x1'" in rx.ols(X[:, [0, 1, 0]], y).summary()


def test_a_batch_is_summarised_by_its_spread():
    fits = rx.ols(*regression(0, batch=(6,)))
    many = fits[np.arange(6000) % 6]
    assert "6,000 models" in many.summary()
    assert len(many.summary().splitlines()) == len(fits.summary().splitlines()) < 60
    assert f"{fits.r2.max():.6g}" in many.summary()
    assert_array_equal(fits.to_frame()["se"], fits.se.ravel())


def test_a_digest_keeps_infinities_and_counts_nan():
    (row,) = digest("", [("x", [1, 2, 3, np.inf, np.inf, np.nan])]).rows
    assert row == ["x", "1", "2", "3", "inf", "inf", "1"]


@pytest.mark.parametrize(
    ("result", "value"),
    [
        (lambda fit: fit.wald_test(["x1", "x2", "x3"]), lambda test: test.statistic),
        (lambda fit: fit.anova(), lambda anova: anova.ss[..., 1]),
        (lambda fit: fit.delta(lambda b: b[1] / b[2]), lambda derived: derived.se),
        (lambda fit: fit.prediction(X[:1]), lambda points: points.se),
    ],
)
def test_every_result_reports_its_numbers(result, value):
    batch = result(rx.ols(*regression(0, batch=(6,))))
    for found in (batch, batch[2]):
        assert f"{value(found).max():.6g}" in found.summary()
        assert value(found).max() in found.to_frame().to_numpy()
        assert repr(found).startswith(type(found).__name__)


def test_diagnostics_report_their_numbers():
    data = regression(0, batch=(6,))
    rows, tests = rx.influence(*data), rx.diagnose(*data)
    for index in (2, slice(None)):
        assert f"{rows[index].cooks_d.max():.6g}" in rows[index].summary()
        assert f"{tests[index].white.p.max():.6g}" in tests[index].summary()
        assert_array_equal(rows[index].to_frame()["dffits"], rows[index].dffits.ravel())


@pytest.fixture
def report():
    return rx.Report(HOSTILE, [table([HOSTILE, "n"], [[HOSTILE, 1.5]])], [HOSTILE])


def test_html_keeps_text_as_text(report):
    root = ElementTree.fromstring(report.to_html())
    assert [node.text for node in root.iter()].count(HOSTILE.replace("\n", " ")) == 4


def test_latex_keeps_text_as_text(report):
    escaped = r"\textless{}b\textgreater{}\&\textbar{}a\_\$x\$\textbackslash{}input\{f\}\% z"
    assert report.to_latex().count(escaped) == 4


def test_markdown_keeps_text_as_text(report):
    assert report.to_markdown().count(r"&lt;b&gt;&amp;\|a\_\$x\$\\input{f}% z") == 4


def test_a_report_can_be_pickled(report):
    assert pickle.loads(pickle.dumps(report)).to_latex() == report.to_latex()
