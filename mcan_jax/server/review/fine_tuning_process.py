"""The subprocess of FineTuningManager: fine-tunes a model, and evaluates it before and after."""

import json
import os
import shutil
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict
from scipy import stats

import mcan_jax
from lesion_io import tables
from mcan_jax.config.fields import flatten_config
from mcan_jax.config.loading import BUILT_IN_CONFIG_DIRECTORY
from mcan_jax.prediction_store.record import ACCEPTED, CORRECTED
from mcan_jax.server.review.fine_tuning import LOCK_FILE, SCRATCH_DIRECTORY, STATE_FILE
from mcan_jax.server.review.fine_tuning_results import (
    MIN_TEST_IMAGE_COUNT,
    FineTuningResult,
    PairedScore,
    write_result,
)
from mcan_jax.server.review.settings import ModelSpec
from mcan_jax.storage.sources import read_model

NICENESS = 10  # Keeps the page responsive.
RECALIBRATED_FIELDS = ("predict.level", "predict.review_below")  # Not inherited from the initial model.


def main() -> None:
    """Runs the job on the first line of standard input. Exits early if standard input closes."""
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()
    os.nice(NICENESS)
    directory = Path(job["job_directory"])
    with filelock.FileLock(directory / LOCK_FILE):
        try:
            state = run_job(ModelSpec(*job["model_spec"]), job["statuses"], directory, Path(job["model_file"]))
        except (mcan_jax.UserError, mcan_jax.DataError, OSError) as error:
            state = {"stage": "failed", "error": str(error)}
        finally:
            shutil.rmtree(directory / SCRATCH_DIRECTORY, ignore_errors=True)
        tables.write_json(directory / STATE_FILE, state)


def run_job(spec: ModelSpec, statuses: dict[str, str], job_directory: Path, model_file: Path) -> dict[str, Any]:
    """Fine-tunes `spec`, and exports the result to `model_file`.

    Args:
        spec: The initial model.
        statuses: Each image's status, accepted or corrected, by its id in the snapshot.
        job_directory: The directory with the snapshot and the state file.
        model_file: The output path.

    Returns:
        The final state. `model` is None if no epoch improved on the initial weights.
    """
    scratch, trust = job_directory / SCRATCH_DIRECTORY, spec.trust_model_code
    config = create_config(spec, scratch / "reviewed", image_count=len(statuses))
    tables.write_json(job_directory / STATE_FILE, {"stage": "training", "epochs": config.train.epochs})
    run = mcan_jax.train(config, scratch / "run", trust_model_code=trust)
    if not run.load_best_model().training[-1]["epoch"]:
        return {"stage": "done", "model": None}

    tables.write_json(job_directory / STATE_FILE, {"stage": "scoring"})
    # This config sets only the data, so each model is evaluated with its own settings.
    data_config = mcan_jax.get_config("mcan:folder", {"data.source": config.data.source})
    before = mcan_jax.evaluate(
        spec.source, data_config, output=scratch / "before", overrides=spec.overrides, trust_model_code=trust
    )
    after = mcan_jax.evaluate(run, data_config, output=scratch / "after", trust_model_code=trust)
    ious_before, ious_after = ({row["id"]: row["iou"] for row in each.images} for each in (before, after))
    leaked_ids = {*(before.overlap or ()), *(before.validation_overlap or ())}
    result = compare_models(spec.source, statuses, ious_before, ious_after, leaked_ids=leaked_ids)
    write_result(model_file, result)  # First, so that a kill leaves no model without its verdict.
    mcan_jax.export(run, model_file)
    return {"stage": "done", "model": model_file.name}


def compare_models(
    initial_source: str,
    statuses: Mapping[str, str],
    ious_before: Mapping[str, float],
    ious_after: Mapping[str, float],
    *,
    leaked_ids: Collection[str] = (),
) -> FineTuningResult:
    """Pairs the two models' IoUs by image id. `leaked_ids` are excluded, since they are not held out."""
    test_ids = [image_id for image_id in ious_before if image_id not in leaked_ids]
    scores = {
        status: PairedScore(
            len(ids), fmean(ious_before[key] for key in ids), fmean(ious_after[key] for key in ids)
        )
        for status in (CORRECTED, ACCEPTED)
        if (ids := [image_id for image_id in test_ids if statuses[image_id] == status])
    }
    differences = [ious_after[image_id] - ious_before[image_id] for image_id in test_ids]
    p_value = _compute_sign_flip_p_value(differences) if len(test_ids) >= MIN_TEST_IMAGE_COUNT else None
    return FineTuningResult(initial_source, len(statuses), scores, p_value, len(ious_before) - len(test_ids))


def create_config(spec: ModelSpec, data_source: Path, *, image_count: int) -> ConfigDict:
    """Returns the architecture's fine-tuning recipe, with the config fields that are stored in the model."""
    stored_fields = flatten_config(read_model(spec.source).with_overrides(spec.overrides).config)
    model_name = stored_fields["model.name"]
    recipe = f"{model_name if (BUILT_IN_CONFIG_DIRECTORY / f'{model_name}.py').is_file() else 'unet'}:folder"
    overrides = {field: value for field, value in stored_fields.items() if field not in RECALIBRATED_FIELDS}
    overrides |= {"data.source": str(data_source), "train.init_from": spec.source}
    batch_size = mcan_jax.get_config(recipe, overrides).train.batch_size
    while batch_size > 2 and batch_size > image_count / 4:  # An epoch needs several steps.
        batch_size //= 2
    return mcan_jax.get_config(recipe, overrides | {"train.batch_size": batch_size})


def _compute_sign_flip_p_value(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of a paired permutation test of the mean. It is exact up to 13 images.

    A rank test would not do: the initial model scores 1 on each mask that it drew and a reviewer accepted, so
    many tiny losses there would outrank large gains on the corrected masks.
    """
    return float(
        stats.permutation_test((differences,), np.mean, permutation_type="samples", batch=100, rng=0).pvalue
    )


def _wait_for_parent_exit() -> None:
    """Terminates this process at EOF on standard input."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
