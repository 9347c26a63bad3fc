"""Checks that two calls agree, then times them warm and interleaved."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

Call = Callable[[], Any]

SECONDS_PER_PAIR = 1.5
FEWEST_ROUNDS = 3


@dataclass
class Peer:
    """`prepare` imports the peer and returns the call to time; an ImportError skips it."""

    name: str
    prepare: Callable[[], Call]
    target: float = 2
    # The peer does only this share of the job, as a slow loop may; its time is scaled up.
    share: float = 1


@dataclass
class Contest:
    """Every call returns a tuple of arrays, which agree within the tolerances."""

    size: str
    ours: Call
    peers: list[Peer]
    rtol: float = 1e-7
    atol: float = 1e-10


@dataclass
class Job:
    """`build(**sizes)` makes the data. Each variant changes some of the sizes."""

    name: str
    build: Callable[..., Contest]
    variants: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Timing:
    peer: Peer
    first: float
    ours: float
    theirs: float


def regression_data(*shape: int, noise: float = 1, order: str = "C") -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = np.asarray(rng.normal(size=shape), order=order)  # type: ignore[call-overload]
    return X, 1 + X @ rng.normal(size=shape[-1]) + noise * rng.normal(size=shape[:-1])


def timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    # Only where needed: on NumPy arrays this would add a tenth to the briefest calls.
    if not isinstance(result, tuple) or not isinstance(result[0], np.ndarray | np.generic):
        jax.block_until_ready(result)
    return time.perf_counter() - start, result


def run(contest: Contest) -> Iterator[Timing | str]:
    first, expected = timed(contest.ours)
    for peer in contest.peers:
        try:
            call = peer.prepare()
            found = call()
        except ImportError as error:
            yield f"skipped {peer.name}: {error}"
            continue
        for ours, theirs in zip(expected, found, strict=True):
            part = (
                ours
                if peer.share == 1 or np.shape(ours) == np.shape(theirs)
                else ours[: len(theirs)]
            )
            np.testing.assert_allclose(part, theirs, contest.rtol, contest.atol, err_msg=peer.name)
        rounds: list[tuple[float, float]] = []
        deadline = time.perf_counter() + SECONDS_PER_PAIR
        while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
            rounds.append((_turn(contest.ours), _turn(call)))
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        yield Timing(peer, first, ours, theirs / peer.share)


def _turn(call: Call) -> float:
    """The median of one side's calls for 0.25 s, or of one call if that takes longer.

    OpenBLAS's threads spin for about 0.1 s after their work, so with shorter turns each side
    would be timed while the other's threads still hold the cores.
    """
    times = [timed(call)[0]]
    deadline = time.perf_counter() + 0.25 - times[0]
    while time.perf_counter() < deadline:
        times.append(timed(call)[0])
    return statistics.median(times)
