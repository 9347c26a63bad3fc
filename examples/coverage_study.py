"""How often three 95% intervals cover a slope of 1 when the errors spread with x."""

import jax

import regrax as rx


def experiment(key):
    data_key, key = jax.random.split(key)
    x, noise = jax.random.normal(data_key, (2, 25))
    y = x + abs(x) * noise
    fits = {cov: rx.ols(x, y, cov=cov) for cov in ("classical", "HC3")}
    fits["bootstrap"] = rx.bootstrap(x, y, key=key, n_resamples=999)
    return {name: fit.conf_int(0.95)[1] for name, fit in fits.items()}


study = rx.simulate(experiment, key=0, n_replicates=2000)
print(study.coverage(["classical", "HC3", "bootstrap"], truth=1).summary())
