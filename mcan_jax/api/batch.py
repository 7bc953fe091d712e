"""Runs the Ray job of `--mode=batch`, whose packages are in the `ray` extra."""

import importlib.util
from collections.abc import Sequence

from lesion_io.errors import UserError
from mcan_jax.batch.predictor import BatchPredictor

REQUIRED_PACKAGES = ("ray", "pyarrow", "pandas")


def run_batch_job(
    predictor: BatchPredictor, inputs: Sequence[str], output: str, *, ray_address: str | None = None
) -> object:
    """Returns the summary of `run_job`. Raises UserError without Ray Data, or if files were skipped."""
    if not all(map(importlib.util.find_spec, REQUIRED_PACKAGES)):
        raise UserError(
            '--mode=batch needs Ray Data. In a clone of mcan-jax, run: pip install ".[ray]", or with the '
            'inference-only install: pip install "ray[data]"'
        )
    from mcan_jax.batch.job import run_job

    return run_job(predictor, inputs, output, ray_address=ray_address).check()
