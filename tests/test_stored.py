"""Stored results open whole, whichever release wrote them, and bad files are refused."""

import copy
import dataclasses
import datetime as dt
import errno
import gzip
import io
import json
import os
import pickle
import uuid
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import stored_results
from numpy.testing import assert_allclose, assert_array_equal
from stored_results import FOLDER, FORMULA, FRAME, INDEXES, Outcome, answers_of, table_of

import regrax as rx

# What 0.1.0 itself said of each result.
ANSWERS = json.loads((FOLDER / "0.1.0" / "answers.json").read_text())
X, Y = FRAME.x.to_numpy(), FRAME.y.to_numpy()


@pytest.fixture(scope="module")
def fresh():
    return stored_results.results()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result"


def saved(result, path):
    result.save(path)
    return rx.load(path)


def loaded(content, path, **options):
    path.write_bytes(content)
    return rx.load(path, **options)


def old_pickle(protocol):
    return gzip.decompress((FOLDER / "0.1.0" / f"protocol-{protocol}.pickle.gz").read_bytes())


def assert_says_the_same(result, name):
    found = answers_of(result)
    narrow = name in ("jax", "simulation-fits")
    for column, expected in ANSWERS[name].items():
        if isinstance(expected[0], str):
            assert found[column] == expected, (name, column)
        else:
            assert_allclose(found[column], expected, 1e-4 if narrow else 1e-6, err_msg=name)


def assert_same_arrays(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (type(a), a.dtype, a.shape) == (type(b), b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def names_in(content):
    names = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Spy(io.BytesIO(content)).load()
    return {name for name in names if not name.startswith("numpy")}


def test_a_pickle_of_tuples_of_results_from_0_1_0_opens_whole():
    stored = rx.load(FOLDER / "0.1.0.pickle")
    assert len(stored) == 17
    for name, (result, table) in stored.items():
        found = pd.DataFrame(table_of(result))[list(table)]
        pd.testing.assert_frame_equal(found, pd.DataFrame(table), rtol=1e-6, obj=name)
    expected = rx.ols(FORMULA, FRAME).predict(FRAME[5:8])
    assert_allclose(stored["fit"][0].predict(FRAME[5:8]), expected, 1e-10)
    (report,) = rx.load(FOLDER / "0.1.0" / "report.pickle")
    assert "Wald test" in report.to_latex()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_kind_pickled_by_0_1_0_opens_whole_and_can_be_saved(protocol, path):
    stored = loaded(old_pickle(protocol), path, allow=[Outcome])
    assert list(stored) == list(ANSWERS)
    assert isinstance(stored["jax"].coef, jax.Array)
    assert type(stored["simulation-namedtuple"].values) is Outcome
    assert stored["subsets-recipe"].labels.recipe is not None
    for name, result in stored.items():
        assert_says_the_same(result, name)
        assert_same_arrays(saved(result, path), result)


@pytest.mark.parametrize("name", ANSWERS)
def test_files_of_format_1_open_whole(name):
    assert_says_the_same(rx.load(FOLDER / "format-1" / f"{name}.npz"), name)


def test_the_samples_cover_every_public_result(fresh):
    public = {x for x in vars(rx).values() if isinstance(x, type) and hasattr(x, "save")}
    assert {type(result) for result in fresh.values()} == public


def test_files_pickles_and_copies_keep_every_bit(fresh, path):
    for name, result in fresh.items():
        content = pickle.dumps(result)
        own = {"stored_results.Outcome"} if "namedtuple" in name else set()
        assert names_in(content) == {"regrax._restore", *own}
        clones = [pickle.loads(content), copy.copy(result), copy.deepcopy(result)]
        clones += [loaded(content, path, allow=[Outcome]), saved(result, path)]
        for clone in clones:
            assert type(clone) is type(result)
            assert_same_arrays(clone, result)
            assert clone.summary() == result.summary()
        if not own and name != "subsets-recipe":
            assert jax.tree.structure(clones[-1]) == jax.tree.structure(result)
    assert names_in(pickle.dumps(fresh["fit"].summary())) == {"regrax._restore"}


def test_a_saved_namedtuple_keeps_its_fields_and_still_pickles(fresh, path):
    study = pickle.loads(pickle.dumps(saved(fresh["simulation-namedtuple"], path)))
    assert (type(study.values).__name__, study.values._fields) == ("Outcome", Outcome._fields)


def test_jax_arrays_keep_their_precision_whatever_the_setting(path):
    with jax.enable_x64(True):
        wide = rx.ols(jnp.asarray(X), jnp.asarray(Y))
    with jax.enable_x64(False):
        assert_same_arrays(saved(wide, path), wide)

    def experiment(key):
        return OrderedDict(b=jax.random.normal(key, dtype="bfloat16"), a=[1j])

    study = rx.simulate(experiment, key=0, n_replicates=3)
    assert_same_arrays(saved(study, path), study)


_AMBIGUOUS = dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
LABELS = [
    *("é\0\ud800", b"\xff", True, 2**70, 0.1, float("inf"), 1j, ("a", (1, None)), frozenset("a")),
    *(Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=5), dt.date(2020, 1, 2), dt.time(1, 2)),
    *(dt.datetime(2020, 1, 2, 3), _AMBIGUOUS, dt.datetime(2020, 1, 1, tzinfo=dt.UTC)),
    *(dt.timedelta(1, 2, 3), np.float32(0.1), np.str_("a"), np.datetime64("2020-01"), np.uint8(3)),
    *(pd.Timestamp(_AMBIGUOUS), pd.Timestamp(1), pd.Timedelta(1), pd.Period("2020Q1")),
    pd.Interval(0.5, 1.0, "left"),
]


@pytest.mark.parametrize("label", LABELS, ids=ascii)
def test_labels_keep_their_type(label, path):
    fit = rx.ols_groups(X, Y, np.fromiter([label] * 24, object))
    assert repr(saved(fit, path).groups[0]) == repr(label)
    # 0.1.0 pickled labels as they are, so the allowed list must cover them too.
    assert repr(loaded(pickle.dumps(label), path)) == repr(label)


_HOURS = pd.date_range("2021-10-30 12:00", periods=24, freq="h", unit="s")
MORE_INDEXES = {
    "naive": _HOURS,
    "ambiguous": _HOURS.tz_localize("UTC").tz_convert("Europe/Paris"),
    "dateutil": _HOURS.tz_localize("UTC").tz_convert("dateutil/Asia/Tokyo"),
    "offset": _HOURS.tz_localize("+05:30"),
    "business": pd.bdate_range("2020", periods=24, freq="C", holidays=["2020-01-02"]),
    "months": pd.period_range("2020", periods=24, freq="M"),
    "durations": pd.timedelta_range("1D", periods=24),
    "range": pd.RangeIndex(5, 53, 2, name=("a", 1)),
    "text": pd.Index([f"row {i}" for i in range(24)]),
    "tuples": pd.Index([(i, "a") for i in range(24)], tupleize_cols=False),
    "nullable": pd.Index([None, *range(23)], dtype="Int64"),
    "arrow": pd.Index(range(1, 25), dtype="int64[pyarrow]"),
    "categories": pd.CategoricalIndex(range(24), range(30, -1, -1), ordered=True),
    "intervals": pd.interval_range(0, 24, closed="left"),
}


@pytest.mark.parametrize("name", INDEXES | MORE_INDEXES)
def test_windows_keep_their_index(name, path):
    index = (INDEXES | MORE_INDEXES)[name]
    fit = rx.ols_rolling("y ~ x", FRAME.set_index(index), 22)
    again = saved(fit, path)
    assert_array_equal(again.named(index[-2]).coef, fit.coef[-2])
    assert list(map(str, again.ends)) == list(map(str, fit.ends))
    if name != "dateutil":
        pd.testing.assert_index_equal(again.labels.names.values, index, check_freq=False)
    pd.testing.assert_index_equal(loaded(pickle.dumps(index), path), index)


def test_broadcast_arrays_are_stored_once(path):
    fit = rx.ols(X, Y)
    many = jax.tree.map(lambda x: np.broadcast_to(x, (10**6, *x.shape)), fit)
    again = saved(many, path)
    assert path.stat().st_size < 20_000
    assert len(pickle.dumps(many)) < 20_000
    assert (again.shape, again.coef.strides[0]) == ((10**6,), 0)
    assert_same_arrays(again[-1], fit)


def test_a_wild_test_on_a_mesh_is_stored_without_it(path):
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    test = rx.wild_test(X, Y, 1, key=0, n_resamples=99, mesh=mesh)
    assert_array_equal(saved(test, path).conf_int(), test.conf_int())
    assert b"mesh" not in path.read_bytes()


def test_loading_evaluates_nothing_and_predicting_unpickles_nothing(path, monkeypatch):
    rx.ols("y ~ scale(np.fabs(x))", FRAME).save(path)
    calls = []
    monkeypatch.setattr(np, "fabs", lambda x: calls.append(len(x)) or x)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    fit = rx.load(path)
    fit.summary()
    assert calls == []
    assert_allclose(fit.predict(FRAME[:3]), rx.ols(X, Y).predict(X[:3]))
    assert calls == [3]


def test_what_is_not_data_is_named_by_save_but_can_be_pickled_and_copied(path):
    def study_of(*draws):
        return rx.simulate(lambda key, draw: draw(key), key=0, n_replicates=3, grid={"draw": draws})

    study = study_of(stored_results.as_namedtuple)
    with pytest.raises(TypeError, match=r"function as_namedtuple.* in study\.grid"):
        study.save(path)
    assert list(path.parent.iterdir()) == []
    assert pickle.loads(pickle.dumps(study)).grid == study.grid
    local = study_of(lambda key: 1.0)
    assert copy.deepcopy(local).grid == copy.copy(local).grid == local.grid
    with pytest.raises(TypeError, match="concrete values"):
        jax.jit(lambda y: rx.ols(X, y).save(path))(Y)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Own:
    draw: jax.Array


def test_an_output_of_the_users_class_pickles_without_naming_a_module_of_regrax():
    study = rx.simulate(
        lambda key: Own(jax.random.normal(key)), key=0, n_replicates=3, keep_values=False
    )
    assert names_in(pickle.dumps(study)) == {"regrax._restore", f"{__name__}.Own"}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    rx.ols(X, Y).save(path)
    before = path.read_bytes()

    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*result"):
        rx.ols(X, -Y).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_saving_keeps_links_and_permissions_and_names_a_bad_path(path):
    fit, link = rx.ols(X, Y), path.with_name("link")
    path.touch(0o600)
    link.symlink_to(path)
    fit.save(str(link))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert_same_arrays(rx.load(path), fit)
    with pytest.raises(FileNotFoundError, match=r"absent.fit"):
        fit.save(path.parent / "absent" / "fit")
    with pytest.raises(ValueError, match="not a regular file"):
        fit.save(path.parent)
    with pytest.raises(FileNotFoundError):
        rx.load(path.with_name("absent"))


def test_damaged_files_are_refused(path):
    rx.influence(np.arange(5000), np.sin(np.arange(5000)), measures=["leverage"]).save(path)
    whole, foreign = path.read_bytes(), io.BytesIO()
    np.savez(foreign, x=X)
    middle = len(whole) // 2
    for content in (
        b"",
        b"x,y\n1,2\n",
        foreign.getvalue(),
        whole[:middle],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
        whole.replace(b"(5000,)", b"(1000,)"),
        old_pickle(4)[:5000],
    ):
        with pytest.raises(ValueError, match="result is damaged, or is not a stored result"):
            loaded(content, path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version":1', b'"version":99', "format 99, by a newer regrax"),
        (b'"record":"geometry"', b'"record":"os.system"', "unknown record 'os.system'"),
        (b'"undetermined":', b'"other":', "unknown field 'other'"),
        (b'"tuple":', b'"eval":', "unknown type 'eval'"),
    ],
)
def test_newer_files_are_refused(old, new, message, path):
    with np.load(FOLDER / "format-1" / "fit.npz", allow_pickle=False) as file:
        members = dict(file)
    text = members["regrax.json"].tobytes().replace(old, new)
    with path.open("wb") as file:
        np.savez(file, **members | {"regrax.json": np.frombuffer(text, np.uint8)})
    with pytest.raises(ValueError, match=message):
        rx.load(path)


def test_a_pickle_that_names_anything_else_is_refused_by_name(path):
    with pytest.raises(ValueError, match=r"names stored_results\.Outcome.*allow="):
        loaded(old_pickle(4), path)
    with pytest.raises(TypeError, match="allow must list classes"):
        rx.load(path, allow=["Outcome"])
    for thing, name in ((print, "builtins.print"), (pd.read_pickle, "read_pickle")):
        with pytest.raises(ValueError, match=f"{name}, which is not allowed"):
            loaded(pickle.dumps([thing]), path)
    # The first formula's state is a pickle within the pickle, and the first to name a scalar so.
    nested = old_pickle(3).replace(b"\x8c\x06scalar", b"\x8c\x06arange", 1)
    with pytest.raises(ValueError, match=r"multiarray\.arange, which is not allowed"):
        loaded(nested, path, allow=[Outcome])
