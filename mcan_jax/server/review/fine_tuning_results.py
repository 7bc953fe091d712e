"""The fine-tuned models of a prediction directory, each with its scores and a verdict."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from lesion_io import tables
from mcan_jax.prediction_store.output_kinds import STATE_DIRECTORY

MODEL_DIRECTORY = "fine-tuned"
RESULT_DIRECTORY = f"{STATE_DIRECTORY}/fine-tuning-results"
SIGNIFICANCE_LEVEL = 0.05
MIN_TEST_IMAGE_COUNT = 6  # With n images, the smallest two-sided p-value is 2 / 2**n.

Verdict = Literal["better", "worse", "inconclusive", "too_few_images", "untested"]


class PairedScore(NamedTuple):
    """The mean IoU of the initial and the fine-tuned model on the same test images."""

    image_count: int
    before: float
    after: float


class FineTuningResult(NamedTuple):
    initial_source: str  # Empty if it is unknown.
    image_count: int  # Of all splits.
    scores: dict[str, PairedScore]  # By status, corrected or accepted. A status without images is absent.
    p_value: float | None  # Of the mean paired difference. None if it was not computed.
    excluded_count: int = 0  # Test images that leaked into the initial model, and are not in `scores`.
    leaked_count: int = 0  # Those that are in `scores`. Only a migrated result has any.

    @property
    def test_image_count(self) -> int:
        return sum(score.image_count for score in self.scores.values())

    @property
    def mean_difference(self) -> float:
        total = sum(score.image_count * (score.after - score.before) for score in self.scores.values())
        return total / (self.test_image_count or 1)

    @property
    def verdict(self) -> Verdict:
        if self.test_image_count < MIN_TEST_IMAGE_COUNT:
            return "too_few_images"
        if self.p_value is None:
            return "untested"
        if self.p_value >= SIGNIFICANCE_LEVEL:
            return "inconclusive"
        return "better" if self.mean_difference > 0 else "worse"


def list_model_files(output_directory: Path) -> list[Path]:
    """Returns the fine-tuned models, newest first: their names are timestamps."""
    return sorted((output_directory / MODEL_DIRECTORY).glob("[!.]*.safetensors"), reverse=True)


def read_result(model_file: Path) -> FineTuningResult | None:
    """Returns None if the result is missing or corrupt, since the model is usable without it."""
    try:
        fields = json.loads(_get_result_path(model_file).read_bytes())
        scores = {status: PairedScore(**score) for status, score in fields.pop("scores").items()}
        return FineTuningResult(**fields, scores=scores)
    except FileNotFoundError, ValueError, TypeError, AttributeError, KeyError:
        return None


def write_result(model_file: Path, result: FineTuningResult) -> None:
    scores = {status: score._asdict() for status, score in result.scores.items()}
    path = _get_result_path(model_file)
    path.parent.mkdir(exist_ok=True)
    tables.write_json(path, result._asdict() | {"scores": scores})


def _get_result_path(model_file: Path) -> Path:
    return model_file.parents[1] / RESULT_DIRECTORY / f"{model_file.stem}.json"
