"""Settings for a process that runs one command and ends. The library itself changes none."""

import contextlib
import gc
import os
import warnings

import jax

from regrax.inputs.extras import require

CACHE_BYTES = 32 << 20


def configure() -> None:
    # Imports and tracing make many objects and little garbage.
    gc.freeze()
    gc.set_threshold(100_000)
    if not jax.config.values["jax_compilation_cache_dir"]:
        # Without a folder to write in, the run is only slower.
        with contextlib.suppress(OSError):
            _keep_compiled_code()


def _keep_compiled_code() -> None:
    default = require("platformdirs", "cli").user_cache_dir("regrax", appauthor=False)
    if not (folder := os.environ.get("REGRAX_CACHE_DIR", default)):
        return
    # With a limit on the size, JAX also locks the folder against other runs.
    require("filelock", "cli")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", os.path.abspath(folder))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
