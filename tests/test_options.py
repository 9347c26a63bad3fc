"""Options in combination: every call matches the reference or is refused, and none is ignored.

For each entry point, every pair of option values occurs together in some case. Other cases with
the same property come from another REGRAX_OPTIONS_SEED. JAX_NUM_CPU_DEVICES sizes the mesh.
"""

import collections
import os

import jax
import numpy as np
import pytest
from covering import covering, meets, random_choices
from numpy.testing import assert_allclose
from option_cases import Case
from option_entries import ENTRIES

from regrax.runtime.work import Work

SEED = int(os.environ.get("REGRAX_OPTIONS_SEED", "0"))
# Only one choice in sixteen is a formula, so each entry point starts from one.
FORMULA = {"frame": True, "weights": True, "missing": True} | dict.fromkeys(
    ["batch", "device", "jit"], False
)


def parameters(name, choices):
    """Cases, in which the covariances of a family take turns."""
    turns = collections.Counter()
    for number, (choice, *rest) in enumerate(choices):
        if "cov" in choice:
            kinds = choice["cov"].split()
            turns[choice["cov"]] += 1
            choice = choice | {"cov": kinds[(turns[choice["cov"]] + SEED) % len(kinds)]}
        words = [option if value is True else value for option, value in choice.items() if value]
        label = "-".join([name, str(number), *words]).replace(" ", "_")
        yield pytest.param(ENTRIES[name], Case(choice, 100 * SEED + number), *rest, id=label)


def accepted():
    for number, (name, entry) in enumerate(ENTRIES.items()):
        barred = [conditions for conditions, _ in entry.refusals]
        choices = covering(entry.factors, barred, [SEED, number], FORMULA)
        yield from parameters(name, [(choice,) for choice in choices])


def refused():
    """A few choices for each refusal, to which no other applies."""
    for name, entry in ENTRIES.items():
        found = collections.defaultdict(list)
        for choice in random_choices(entry.factors, 2000, SEED):
            messages = [message for where, message in entry.refusals if meets(choice, where)]
            if len(messages) == 1:
                found[messages[0]].append((choice, messages[0]))
        assert len(found) == len(entry.refusals)
        yield from parameters(name, [pair for pairs in found.values() for pair in pairs[:4]])


@pytest.fixture
def heeded(monkeypatch):
    """Which of `batch_size` and `mesh` any work has been cut by."""
    seen, step, shard_map = set(), Work.step, jax.shard_map

    def watched_step(work, *args):
        seen.update(["batch_size"] * (work.schedule.batch_size is not None))
        return step(work, *args)

    def watched_shard_map(*args, **kwargs):
        seen.update(["mesh"] * ("mesh" in kwargs and kwargs["mesh"].size == jax.device_count()))
        return shard_map(*args, **kwargs)

    monkeypatch.setattr(Work, "step", watched_step)
    monkeypatch.setattr(jax, "shard_map", watched_shard_map)
    return seen


@pytest.mark.parametrize(("entry", "case"), list(accepted()))
def test_accepted(entry, case, monkeypatch, heeded, capsys):
    choice = case.choice
    monkeypatch.setattr("regrax.inputs.precision.has_float64", lambda: not choice["float32"])
    for model, found in case.by_model(case.run(entry.call)):
        expected = entry.expect(model, found)
        assert set(found) == set(expected)
        assert any(np.isfinite(x).any() for x in found.values())
        for name, values in expected.items():
            rtol, atol = case.tolerances
            atol = entry.tolerance(name, choice) or atol
            assert_allclose(found[name], values, rtol, atol, err_msg=name)
    # A trace shows no progress.
    if choice["jit"] or "%|" in capsys.readouterr().err:
        heeded.add("progress")
    assert not choice["scheduled"] or heeded >= set(entry.visible(choice))


@pytest.mark.parametrize(("entry", "case", "message"), list(refused()))
def test_refused(entry, case, message):
    with pytest.raises((TypeError, ValueError), match=message):
        case.run(entry.call)
