"""Executes an evaluation plan: scores the masks, checks for leakage, and writes the result files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lesion_io import tables
from mcan_jax.evaluation import clicks, groups, saved_masks
from mcan_jax.evaluation.leakage import UNKNOWN_LEAKAGE, find_leakage
from mcan_jax.evaluation.model_metadata import collect_model_metadata
from mcan_jax.evaluation.plans import EvaluationPlan, NamedModel, list_ids
from mcan_jax.evaluation.scoring import ImageScore, score_examples
from mcan_jax.evaluation.summary import TRAINING_TIME_FILE, EvaluationSummary, summarize_scores, write_results
from mcan_jax.runtime import processes
from mcan_jax.storage.history import sum_training_seconds


class EvaluationOptions(NamedTuple):
    output_directory: Path | None  # None selects the plan's default.
    column_specs: Sequence[str]  # The values of --by.
    save_masks: bool
    click_count: int  # 0 disables the interactive evaluation.


class EvaluationOutput(NamedTuple):
    directory: Path
    summary: EvaluationSummary  # Empty in all processes but the main one.
    scores: Sequence[ImageScore]


def run_evaluation(plan: EvaluationPlan, options: EvaluationOptions) -> EvaluationOutput:
    """Scores `plan`, and writes every result file except the report. Every process must call it."""
    dataset, split, directory = plan.dataset, plan.split, options.output_directory or plan.default_directory
    # Check the options first, because scoring is slow.
    ids = list_ids(dataset, split)
    groups_by_column = groups.group_by_columns(options.column_specs, ids, dataset, plan.dataset_names)
    if options.save_masks:
        saved_masks.create_mask_directory(directory, ids)

    scores = score_examples(
        plan.mask_source,
        dataset.get_split(split),
        label=f"Scoring {dataset.describe_split(split)}",
        output_directory=directory if options.save_masks else None,
    )
    click_scores = clicks.score_clicks(plan, options.click_count) if options.click_count else []
    if not processes.is_main_process():
        return EvaluationOutput(directory, {}, scores)

    records = [record for model in plan.models for record in model.trained.training]
    leakage = find_leakage(records, dataset, split=split) if plan.models else UNKNOWN_LEAKAGE
    summary = summarize_scores(scores, leakage, dataset, split=split, groups_by_column=groups_by_column)
    summary["model"] = {"run": plan.name} | collect_model_metadata(plan.models)
    summary["clicks"] = clicks.summarize_clicks(click_scores) if click_scores else None
    if click_scores:
        summary["protocols"]["clicks"] = clicks.CLICK_PROTOCOL
    write_results(directory, summary, scores, leakage, [score.to_columns() for score in click_scores])
    _write_training_time(directory / TRAINING_TIME_FILE, plan.models)
    if options.save_masks:
        saved_masks.write_thumbnails(directory, dataset, split)
    return EvaluationOutput(directory, summary, scores)


def _write_training_time(path: Path, models: Sequence[NamedModel]) -> None:
    """Writes the total training time of `models`. If any is unknown, it deletes a stale file instead."""
    seconds = [sum_training_seconds(model.read_history()) for model in models]
    if models and None not in seconds:
        tables.write_json(path, {"seconds": sum(filter(None, seconds))})
    else:
        path.unlink(missing_ok=True)
