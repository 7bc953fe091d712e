"""Renders report.html: one evaluation as a self-contained page."""

import bisect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from lesion_io import filesystem
from mcan_jax.config.building import build_model
from mcan_jax.evaluation import statistics
from mcan_jax.evaluation.metrics import BOUNDARY_TOLERANCE, JACCARD_THRESHOLD, MetricValues
from mcan_jax.evaluation.plans import EvaluationPlan, NamedModel
from mcan_jax.evaluation.runner import EvaluationOutput
from mcan_jax.evaluation.scoring import ImageScore
from mcan_jax.geometry.overlays import CONTOUR_COLOR
from mcan_jax.models import interface, losses
from mcan_jax.report import case_images, charts, summary_text

REPORT_FILE = "report.html"
# The label of each bin, by its inclusive lower edge.
SIZE_BINS = {0.0: "Small: under 5 %", 0.05: "Medium: 5–20 %", 0.2: "Large: 20 % or more"}
CONTRAST_BINS = {0.0: "Low: under 15 %", 0.15: "Medium: 15–30 %", 0.3: "High: 30 % or more"}
log = logging.getLogger(__name__)


def write_report(plan: EvaluationPlan, output: EvaluationOutput) -> None:
    """Writes REPORT_FILE to `output.directory`. Heat maps and training curves require a single model."""
    summary, scores, examples = output.summary, output.scores, plan.dataset.get_split(plan.split)
    data_label = summary_text.format_data_label(summary)
    model = plan.models[0] if len(plan.models) == 1 else None
    cases = {
        category: [
            case_images.render_case(scores[index], examples[index], plan.dataset, plan.mask_source)
            for index in indices
        ]
        for category, indices in case_images.select_case_indices(scores).items()
    }
    first_cases = {category: rendered[0] for category, rendered in cases.items()}
    page = _load_template().render(
        summary,
        summary=summary,
        text=summary_text,
        data_label=data_label,
        iou_histogram=charts.plot_iou_histogram([score.metrics["iou"] for score in scores], title=data_label),
        size_chart=_plot_binned_iou(scores, lambda score: score.lesion_fraction or None, SIZE_BINS, data_label),
        contrast_chart=_plot_binned_iou(scores, lambda score: score.contrast, CONTRAST_BINS, data_label),
        click_chart=_plot_click_curve(summary["clicks"], data_label) if summary["clicks"] else None,
        training_charts=_plot_training_curves(model) if model else {},
        cases=cases,
        heat_maps=case_images.render_heat_maps(first_cases, model.trained) if model else {},
        jaccard_threshold=JACCARD_THRESHOLD,
        boundary_tolerance=BOUNDARY_TOLERANCE,
        ground_truth_color=case_images.GROUND_TRUTH_COLOR,
        prediction_color=CONTOUR_COLOR,
    )
    filesystem.write_text_atomic(output.directory / REPORT_FILE, page)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "jpeg_url": lambda content: charts.encode_data_url(content, "image/jpeg"),
        "svg_url": lambda figure: charts.encode_data_url(charts.encode_figure(figure, "svg"), "image/svg+xml"),
    }
    return environment.get_template("page.html")


def _plot_binned_iou(
    scores: Sequence[ImageScore],
    get_value: Callable[[ImageScore], float | None],
    bins: dict[float, str],
    title: str,
) -> Figure:
    labels = [*bins.values(), "Undefined"]
    rows_by_label: dict[str, list[MetricValues]] = {label: [] for label in labels}
    for score in scores:
        value = get_value(score)
        bin_index = -1 if value is None else bisect.bisect(list(bins), value) - 1
        rows_by_label[labels[bin_index]].append({"iou": score.metrics["iou"]})
    estimates = {
        f"{label}\nn = {len(rows)}": statistics.estimate_means(rows)["iou"]
        for label, rows in rows_by_label.items()
        if rows
    }
    return charts.plot_bars(estimates, xlabel="Mean IoU per image", title=title)


def _plot_click_curve(clicks: dict[str, Any], title: str) -> Figure:
    ious = np.array(clicks["iou"])
    curves = {"IoU": ious, "Target": np.full_like(ious, clicks["target_iou"])}
    return charts.plot_curves(range(len(ious)), curves, xlabel="Clicks", ylabel="Mean per image", title=title)


def _plot_training_curves(model: NamedModel) -> dict[str, Figure]:
    if not (history := model.read_history()):
        return {}

    def plot_columns(ylabel: str, **columns: str) -> Figure:
        # Epoch 0 has no training loss. None becomes NaN, which Matplotlib skips.
        curves = {name: np.array([row[column] for row in history], float) for name, column in columns.items()}
        epochs = [int(row["epoch"]) for row in history]
        return charts.plot_curves(epochs, curves, xlabel="Epoch", ylabel=ylabel, title=history[0]["data"])

    record = model.trained.training[-1]
    has_deep_supervision = len(interface.get_supervision_weights(build_model(model.trained.config))) > 1
    try:
        # The validation loss has no terms for a teacher or for auxiliary outputs, so it may not be comparable.
        if (
            record["distilled"]
            or has_deep_supervision
            or losses.can_use_auxiliary_outputs(record["train"]["loss"])
        ):
            figures = {
                "Training loss by epoch": plot_columns("Loss, with all its terms", Training="loss"),
                "Validation loss by epoch": plot_columns("Mask loss only", Validation="val_loss"),
            }
        else:
            figures = {"Loss by epoch": plot_columns("Loss", Training="loss", Validation="val_loss")}
        figures["Validation scores by epoch"] = plot_columns("Mean per image", IoU="val_iou", Dice="val_dice")
    except KeyError, TypeError:
        log.warning("history.csv has missing columns or values, so the report has no training curves.")
        return {}
    return figures
