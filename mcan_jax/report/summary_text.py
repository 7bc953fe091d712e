"""Formats an evaluation summary as text, for the terminal, the report and notebooks."""

from collections.abc import Sequence

from mcan_jax.evaluation.groups import UNLISTED_GROUP
from mcan_jax.evaluation.metrics import METRIC_HEADINGS, MetricValues
from mcan_jax.evaluation.summary import EvaluationSummary

GROUP_METRICS = ("iou", "dice", "sensitivity", "specificity", "accuracy", "failed")
METRICS_WITH_INTERVALS = ("iou", "dice")
MAX_LISTED_IDS = 3


def format_summary(summary: EvaluationSummary) -> str:
    """Returns the text that `--mode=eval` prints."""
    data_label = format_data_label(summary)

    def format_row(row_name: str, values: MetricValues) -> str:
        cells = "".join(f"{values[name]:8.4f}" if name in values else " " * 8 for name in METRIC_HEADINGS)
        return f"{row_name:<10}{cells}  {data_label}"  # A row is often quoted without the header.

    lines = [
        f"{data_label}; {describe_model(summary)}",
        " " * 10 + "".join(f"{heading:>8}" for heading in METRIC_HEADINGS.values()),
        format_row("per_image", summary["per_image"]),
    ]
    if summary["count"] > 1:
        intervals = summary["intervals"]["per_image"]
        lines += [
            format_row(percentile, {name: interval[index] for name, interval in intervals.items()})
            for index, percentile in enumerate(("  2.5 %", " 97.5 %"))
        ]
    lines.append(format_row("pooled", summary["pooled"]))
    widths = [26 if name in METRICS_WITH_INTERVALS else 8 for name in GROUP_METRICS]
    for column, groups in get_breakdowns(summary).items():
        for title, *cells in build_group_table(f"per_image, by {column}, with 95 % intervals", groups):
            lines.append("".join(map(str.rjust, cells, widths, strict=True)) + f"  {title}")
    if summary["clicks"]:
        lines += (f"{count:<10}{iou:>26}  {data_label}" for count, iou in build_click_table(summary))
    lines.append(" ".join(f"{name}: {summary['protocols'][name]}." for name in ("per_image", "pooled")))
    return "\n".join([*lines, *list_notes(summary)])


def format_data_label(summary: EvaluationSummary) -> str:
    """Returns the label for a row or a chart, which may be shown without the notes."""
    if len(summary["validation_overlap"] or ()) > summary["count"] / 2:
        return f"{summary['data']}, which selected the model's checkpoint or settings"
    return summary["data"]


def get_breakdowns(summary: EvaluationSummary) -> dict[str, dict[str, EvaluationSummary]]:
    """Returns the group summaries by data source and by each `--by` column."""
    if not summary["by_source"]:
        return summary["by"]
    return {"data source" if "source" in summary["by"] else "source": summary["by_source"]} | summary["by"]


def build_group_table(title: str, groups: dict[str, EvaluationSummary]) -> list[list[str]]:
    """Returns a header row, and one row per group."""

    def format_cell(group: EvaluationSummary, name: str) -> str:
        interval = group["intervals"]["per_image"][name] if name in METRICS_WITH_INTERVALS else None
        return _format_estimate(group["per_image"][name], interval)

    rows = [[group["data"], *(format_cell(group, name) for name in GROUP_METRICS)] for group in groups.values()]
    return [[title, *(METRIC_HEADINGS[name] for name in GROUP_METRICS)], *rows]


def build_click_table(summary: EvaluationSummary) -> list[list[str]]:
    """Returns a header row, and one row per number of clicks."""
    ious = map(_format_estimate, summary["clicks"]["iou"], summary["clicks"]["intervals"]["iou"], strict=True)
    return [["Clicks", "IoU per image (95 %)"], *([str(count), iou] for count, iou in enumerate(ious))]


def list_notes(summary: EvaluationSummary) -> list[str]:
    """Returns the caveats and findings that accompany the scores."""
    describe_fns = (
        describe_clicks,
        describe_resizing,
        describe_area_bias,
        describe_empty_masks,
        describe_ground_truth,
        describe_excluded_duplicates,
        describe_unlisted_images,
        describe_leakage,
    )
    return [text for describe in describe_fns if (text := describe(summary))]


def describe_clicks(summary: EvaluationSummary) -> str:
    if not (clicks := summary["clicks"]):
        return ""
    cap = clicks["max_clicks"]
    text = (
        f"Mean clicks to reach an IoU of {clicks['target_iou']}: {clicks['clicks_to_target']:.2f}, capped at "
        f"{cap}. {clicks['target_not_reached']:.0%} of the images do not reach it, and count as {cap}. "
        f"The clicks are simulated from the ground truth: {summary['protocols']['clicks']}."
    )
    if count := clicks["without_original_image"]:
        text += (
            f" For {count} of the images no original file is available, so the clicks zoom into the prepared "
            f"{summary['image_size']}×{summary['image_size']} image."
        )
    return text


def describe_resizing(summary: EvaluationSummary) -> str:
    if not (resized := summary["resized_predictions"]):
        return ""
    first, *others = resized["from"]
    sizes = f"{len(others) + 1} sizes, such as {first}," if others else first
    return (
        f"{resized['count']} of the {summary['count']} predictions were resized from {sizes} to the ground "
        "truth's size, on the assumption that each covers its whole image, with no padding."
    )


def describe_unlisted_images(summary: EvaluationSummary) -> str:
    return " ".join(
        f"The table for {column} has no row for {_format_ids(groups[UNLISTED_GROUP]['ids'])}."
        for column, groups in summary["by"].items()
        if UNLISTED_GROUP in groups
    )


def describe_area_bias(summary: EvaluationSummary) -> str:
    if not (bias := summary["area_bias"]):
        return ""
    return (
        f"The predicted area differs from the ground truth's by a median of {bias['median']:+.1%}, and is too "
        f"large on {bias['too_wide']:.0%} of the images."
    )


def describe_empty_masks(summary: EvaluationSummary) -> str:
    if not (ids := summary["empty_masks"]):
        return "No predicted mask is empty."
    return (
        f"The predicted mask is empty for {_format_ids(ids)}, of which "
        f"{summary['empty_masks_with_lesion']} had a lesion."
    )


def describe_ground_truth(summary: EvaluationSummary) -> str:
    if not (ids := summary["model_made_masks"]):
        return ""
    return (
        f"The ground truth of {_format_ids(ids)} is model-labelled, so their scores measure only agreement "
        "with a model's output."
    )


def describe_excluded_duplicates(summary: EvaluationSummary) -> str:
    if not (lines := summary["left_out"]):
        return ""
    return f"Images excluded as duplicates of another source: {len(lines)}. For example, {lines[0]}."


def describe_model(summary: EvaluationSummary) -> str:
    model = summary["model"]
    if "members" in model:
        return f"the ensemble of {model['run']}"
    if "epoch" not in model:
        return f"the masks in {model['run']}"
    if model["epoch"] == 0:
        return "the initial weights" + (
            ", which no epoch of fine-tuning beat" if model["keep"] == "best" else ""
        )
    return f"{model['keep']} checkpoint, from epoch {model['epoch']}"


def describe_leakage(summary: EvaluationSummary) -> str:
    """Describes which scored images were in the model's training or validation data, and what is unchecked."""
    training_ids, method = summary["overlap"], summary["protocols"]["overlap"]
    if training_ids is None:
        sentences = [f"Overlap with the training data: {method}."]
    elif training_ids:
        sentences = [f"The model was trained on {_format_ids(training_ids)}."]
    else:
        sentences = ["Overlap with the training data: none found."]
    if subset := summary["without_overlap"]:
        sentences.append(f"Without them {_format_subset_iou(subset, summary)}.")
    if validation_ids := summary["validation_overlap"]:
        sentences.append(
            f"Its checkpoint or settings were selected on {_format_ids(validation_ids)}, which biases their "
            "scores upward."
        )
    if subset := summary["without_either_overlap"]:
        sentences.append(f"On the {subset['count']} with no leak found, {_format_subset_iou(subset, summary)}.")
    if unchecked := summary["overlap_unchecked"]:
        sentences.append(f"Not checked: {'; '.join(unchecked)}. Otherwise, {method}.")
    elif training_ids is not None:
        sentences.append(f"{method.capitalize()}.")
    return " ".join(sentences)


def _format_estimate(value: float, interval: Sequence[float] | None) -> str:
    return f"{value:.4f} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else f"{value:.4f}"


def _format_ids(ids: Sequence[str]) -> str:
    remainder = f" and {len(ids) - MAX_LISTED_IDS} more" if len(ids) > MAX_LISTED_IDS else ""
    return f"{len(ids)} of these images ({', '.join(ids[:MAX_LISTED_IDS])}{remainder})"


def _format_subset_iou(subset: EvaluationSummary, summary: EvaluationSummary) -> str:
    return f"the IoU per image is {subset['per_image']['iou']:.4f} ({summary['data']})"
