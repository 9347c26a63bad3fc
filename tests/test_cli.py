import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import regrax as rx
from regrax.cli import main
from regrax.cli.arguments import parse_arguments
from regrax.cli.model import load

BANK = Path(__file__).resolve().parents[1] / "examples" / "bank_loans.csv"
PREDICTORS = ["loan_balance", "receivables", "loan_count", "fixed_investment"]
MODEL = ["--y", "npl", "--x", *PREDICTORS]
FORMULA = "npl ~ " + " + ".join(PREDICTORS)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(["fit", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        if status:
            assert (out, err.count("\n")) == ("", 1)
        return err if status else out

    return run


@pytest.fixture
def bank(tmp_path):
    frame = pl.read_csv(BANK).with_columns(
        region=pl.format("r{}", pl.col("branch") % 3), pair=pl.col("branch") // 2
    )
    frame.write_csv(tmp_path / "bank.csv")
    return frame, tmp_path / "bank.csv"


def test_json_has_the_fits_fields_in_full_precision(run):
    found = json.loads(run(BANK, *MODEL, "--format", "json", "--level", 0.9))
    fit = rx.ols(FORMULA, pl.read_csv(BANK))
    assert found["terms"] == ["Intercept", *PREDICTORS]
    for name in ("coef", "se", "p", "aliased", "cov", "nobs", "r2", "f_p", "aic", "status"):
        assert found[name] == np.asarray(getattr(fit, name)).tolist()
    assert found["conf_int"] == fit.conf_int(0.9).tolist()
    assert_allclose([found["r2"], found["f"]], [0.796605855249, 19.5828118903], rtol=1e-11)


def test_text_is_the_summary_however_the_model_is_given(run, tmp_path, monkeypatch):
    expected = rx.ols(FORMULA, pl.read_csv(BANK)).summary() + "\n"
    pl.read_csv(BANK).drop("branch").write_parquet(tmp_path / "bank.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(BANK.read_bytes())))
    assert run(BANK, *MODEL) == expected
    assert run(tmp_path / "bank.parquet", "--y", "npl") == expected
    assert run("-", "--formula", "npl ~ . - branch") == expected


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--weights loan_count", {"weights": "loan_count"}),
        ("--cluster pair --cov CR0", {"cov": rx.Cluster("pair", "CR0")}),
    ],
)
def test_options_reach_the_fit(run, bank, arguments, options):
    frame, path = bank
    fit = rx.ols(FORMULA, frame, **options)
    for model in (MODEL, ["--formula", FORMULA]):
        found = json.loads(run(path, *model, *arguments.split(), "--format", "json"))
        assert_allclose([found["coef"], found["se"]], [fit.coef, fit.se], rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "name", "value"),
    [
        ("--frequencies loan_count", "frequencies", "loan_count"),
        ("--no-intercept", "intercept", False),
        ("--cov hc3", "cov", "HC3"),
        ("--lags 2", "cov", rx.NeweyWest(2)),
    ],
)
def test_other_options_become_the_librarys(arguments, name, value):
    options = parse_arguments(["fit", str(BANK), "--formula", FORMULA, *arguments.split()])
    assert load(options).options[name] == value


def test_groups_give_one_model_for_each_label(run, bank):
    frame, path = bank
    fit = rx.ols_groups(FORMULA, frame, "region")
    arguments = [path, *MODEL, "--groups", "region"]
    found = json.loads(run(*arguments, "--format", "json"))
    assert found["groups"] == ["r0", "r1", "r2"]
    assert_allclose(found["coef"], fit.coef)
    rows = pl.read_csv(run(*arguments, "--format", "csv").encode())
    assert rows.row(7)[:2] == ("r1", "receivables")
    assert_allclose(rows["se"], fit.se.ravel())
    assert f"{fit.se[2, 1]:.6g}" in run(*arguments)


def test_the_bootstrap_is_the_librarys_with_that_seed(run):
    boot = rx.bootstrap(FORMULA, pl.read_csv(BANK), key=7, n_resamples=500)
    arguments = [BANK, *MODEL, "--bootstrap", 500, "--seed", 7]
    found = json.loads(run(*arguments, "--format", "json"))["bootstrap"]
    assert_allclose(found["conf_int"], boot.conf_int())
    rows = pl.read_csv(run(*arguments, "--format", "csv").encode())
    assert_allclose(rows["bootstrap_low", "bootstrap_high"], boot.conf_int())
    text = run(*arguments)
    assert "Analysis of variance" in text
    assert boot.summary() in text
    assert "compilation included" in text


def test_each_group_is_bootstrapped_as_if_alone(run, tmp_path):
    frame = pl.read_csv(BANK)
    twice = [frame.with_columns(g=pl.lit("b")), frame.with_columns(-pl.col("npl"), g=pl.lit("a"))]
    pl.concat([*twice, frame[:1].with_columns(g=pl.lit(None, pl.String))]).write_csv(tmp_path / "t")
    boot = rx.bootstrap(FORMULA, frame, key=7, n_resamples=500)
    arguments = [tmp_path / "t", *MODEL, "--groups", "g", "--bootstrap", 500, "--seed", 7]
    found = json.loads(run(*arguments, "--format", "json"))["bootstrap"]
    assert_allclose(found["conf_int"], [-boot.conf_int()[:, ::-1], boot.conf_int()])
    assert f"{boot.conf_int()[2, 0]:.6g}" in run(*arguments, "--plots", tmp_path / "g.svg")
    assert "receivables" in (tmp_path / "g.svg").read_text()


def test_undefined_values_are_null_and_explained(run, tmp_path):
    pl.read_csv(BANK).with_columns(loan_count=pl.col("receivables") * 2).write_csv(tmp_path / "a")
    found = json.loads(run(tmp_path / "a", *MODEL, "--format", "json"))
    assert [value is None for value in found["coef"]] == [False, False, False, True, False]
    assert found["notes"][0].startswith("ALIASED")


def test_headers_and_cells_stay_text(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=open('ran','w')", "<script>x</script>", " @SUM(A1);+1", "`+open('ran','w')+`"]
    frame = pl.read_csv(BANK).drop("branch").rename(dict(zip(PREDICTORS, names, strict=True)))
    frame.with_columns(g=pl.Series(["=1+1"] * 12 + ["-2"] * 13)).write_csv("in.csv")
    arguments = ["in.csv", "--formula", "npl ~ .", "--groups", "g", "--format"]
    rows = list(csv.reader(io.StringIO(run(*arguments, "csv"))))
    assert {row[0] for row in rows[1:]} == {"-2", "'=1+1"}
    assert [row[1] for row in rows[2:6]] == [f"'{names[0]}", names[1], "'@SUM(A1);'+1", names[3]]
    page = run(*arguments, "html")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_files_are_written_once_and_never_overwritten(run, tmp_path):
    report, picture = tmp_path / "report.tex", tmp_path / "fit.png"
    assert run(BANK, *MODEL, "--format", "latex", "--output", report, "--plots", picture) == ""
    before = report.read_bytes(), picture.read_bytes()
    assert rb"loan\_balance & 0.0401384" in before[0]
    assert before[1].startswith(b"\x89PNG")
    for option, path in (("--output", report), ("--plots", picture)):
        assert "overwrites nothing" in run(BANK, "--y", "npl", option, path, status=2)
    assert (report.read_bytes(), picture.read_bytes()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either as --y"),
        ("--y npl --formula npl~1", "either as --y"),
        ("--y nlp", "no column 'nlp'. Did you mean 'npl'?"),
        ("--formula npl~log(recievables)", "Did you mean 'receivables'?"),
        ("--y npl --x npl", "named twice"),
        ("--y npl --level 0.05", "Did you mean level=0.95?"),
        ("--y npl --level 95", "such as 0.95"),
        ("--y npl --cov CR1", "go together"),
        ("--y npl --cov HC9", "must be one of"),
        ("--y npl --cov HC1 --lags 2", "--lags goes with"),
        ("--y npl --seed 1", "add --bootstrap"),
        ("--y npl --bootstrap 0", "between 1 and"),
        ("--y npl --bootstrap many", "invalid int value"),
        ("--y npl --plots fit.txt", "ends in .png"),
        ("--y npl --output nowhere/fit.txt", "no folder nowhere"),
        ("--y npl --x loan_count receivables branch loan_balance --frequencies npl", "in row 2,"),
    ],
)
def test_errors_are_one_line(run, arguments, message):
    assert message in run(BANK, *arguments.split(), status=2)


def test_a_missing_file_is_named(run, tmp_path):
    assert "absent.csv: No such file" in run(tmp_path / "absent.csv", "--y", "y", status=2)


def test_the_output_files_ending_chooses_the_format(run, tmp_path):
    run(BANK, *MODEL, "--output", tmp_path / "r.HTML")
    assert (tmp_path / "r.HTML").read_text().startswith("<!DOCTYPE html>")
    assert "cannot write a .xlsx" in run(BANK, *MODEL, "--output", tmp_path / "r.xlsx", status=2)


def test_a_write_that_fails_leaves_no_file_and_is_named(run, tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, content):
            super().write(content[:5])
            raise OSError(28, "No space left on device")

    opened = Path.open
    monkeypatch.setattr(
        Path, "open", lambda x, *a, **k: Full(x, "x") if x.suffix == ".txt" else opened(x, *a, **k)
    )
    targets = "--output", tmp_path / "r.txt", "--plots", tmp_path / "r.svg"
    assert "r.txt: No space left" in run(BANK, *MODEL, *targets, status=2)
    assert not list(tmp_path.iterdir())


def test_formulas_see_a_files_booleans_dates_and_groups(run, tmp_path):
    rows = zip("abababab", [1, 9, 2, 4, 4, 7, 3, 1], [0, 0, 2, 8, 5, 5, 8, 7], strict=True)
    lines = [f"{g},{x},{y},{g == 'a'},2024-03-01 1{j}:00:00\n" for j, (g, x, y) in enumerate(rows)]
    (path := tmp_path / "data.csv").write_text("g,x,y,b,t\n" + "".join(lines))

    def fitted(formula, *more):
        return json.loads(run(path, "--formula", formula, *more, "--format", "json"))

    assert_allclose(
        np.array(fitted("y ~ lag(x)", "--groups", "g")["coef"])[:, 1], [27 / 14, 23 / 38], 1e-12
    )
    assert_allclose(fitted("y ~ 0 + b")["coef"], [5, 3.75])
    assert_allclose(
        fitted("y ~ I(t.dt.hour)")["coef"][1], np.polyfit(range(8), [0, 0, 2, 8, 5, 5, 8, 7], 1)[0]
    )
    assert "no column 'G'" in run(path, "--formula", "y ~ . - t - b - G", status=2)
