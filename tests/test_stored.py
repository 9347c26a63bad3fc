"""Results that were pickled by each release still open, and still say the same."""

import pickle

import pandas as pd
from numpy.testing import assert_allclose
from stored_results import FOLDER, FORMULA, FRAME, table_of

import regrax as rx


def test_stored_results_open_whole():
    paths = sorted(FOLDER.glob("*.pickle"))
    assert rx.__version__ in [path.stem for path in paths]
    for path in paths:
        stored = pickle.loads(path.read_bytes())
        for name, (result, table) in stored.items():
            found = pd.DataFrame(table_of(result))[list(table)]
            pd.testing.assert_frame_equal(found, pd.DataFrame(table), rtol=1e-6, obj=name)
        expected = rx.ols(FORMULA, FRAME).predict(FRAME[5:8])
        assert_allclose(stored["fit"][0].predict(FRAME[5:8]), expected, 1e-10)
