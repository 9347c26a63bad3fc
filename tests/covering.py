"""A few choices of options, in which every value of each meets every value of each other."""

import itertools

import numpy as np

_CANDIDATES = 5000


def meets(choice, conditions):
    """Whether each named option has the value, or one of the list of values, that is given."""
    return all(
        choice[name] in (wanted if isinstance(wanted, list) else [wanted])
        for name, wanted in conditions.items()
    )


def random_choices(factors, count, seed):
    rng = np.random.default_rng(seed)
    columns = [
        [values[i] for i in rng.integers(len(values), size=count)] for values in factors.values()
    ]
    return [dict(zip(factors, row, strict=True)) for row in zip(*columns, strict=True)]


def covering(factors, barred, seed, first):
    """Choices that meet none of the `barred` conditions, of which the first meets those in `first`.

    They are picked greedily, rare pairs first, since those decide how many are needed.
    """
    choices = random_choices(factors, _CANDIDATES, seed)
    # A choice and its opposite show one covariance, say, both settings of every switch.
    switches = {name: values for name, values in factors.items() if len(values) == 2}
    choices += [c | {x: both[c[x] == both[0]] for x, both in switches.items()} for c in choices]
    choices = [choice for choice in choices if not any(meets(choice, x) for x in barred)]
    widest = max(map(len, factors.values()))
    codes = np.array([[factors[name].index(x) for name, x in c.items()] for c in choices])
    pairs = np.column_stack(
        [
            (number * widest + codes[:, a]) * widest + codes[:, b]
            for number, (a, b) in enumerate(itertools.combinations(range(len(factors)), 2))
        ]
    )
    counts = np.bincount(pairs.ravel())
    worth = np.where(counts > 0, np.maximum(counts, 1) ** -6.0, 0)
    chosen, best = [], next(i for i, choice in enumerate(choices) if meets(choice, first))
    while worth.any():
        chosen.append(choices[best])
        worth[pairs[best]] = 0
        best = worth[pairs].sum(axis=1).argmax()
    return chosen
