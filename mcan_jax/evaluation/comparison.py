"""Compares methods with paired statistics, in one block per set of images."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lesion_io.errors import UserError
from mcan_jax.evaluation import statistics
from mcan_jax.evaluation.metrics import MetricValues
from mcan_jax.evaluation.statistics import Estimate
from mcan_jax.evaluation.stored_evaluations import MethodResult

TESTED_METRIC = "iou"  # The metrics are strongly correlated, so testing all would only inflate the correction.


@dataclasses.dataclass
class ComparisonRow:
    method: MethodResult
    parameter_count: int | None
    mac_count: int | None
    training_seconds: float | None  # The mean over the method's runs.
    image_size: int
    run_ious: list[float]
    training_leak_count: int | None  # None if an incomplete check found no leak.
    validation_leak_count: int | None  # Images that only selected the checkpoint or settings.
    resized_count: int  # Masks whose size differed from the ground truth's.
    per_image: dict[str, Estimate]
    pooled: MetricValues
    differences: dict[str, Estimate]  # Paired differences from the block's baseline.
    uncorrected_p_value: float | None  # Of the difference in TESTED_METRIC.
    p_value: float | None = None  # Holm-corrected over all blocks.


class ComparisonBlock(NamedTuple):
    data_label: str
    rows: list[ComparisonRow]  # The first is the baseline.


def compare_methods(methods: Sequence[MethodResult]) -> list[ComparisonBlock]:
    """Groups `methods` into blocks with identical ids and ground truth, and compares each with its baseline."""
    names = list(dict.fromkeys(method.name for method in methods))
    methods_by_images = collections.defaultdict(list)
    for method in methods:
        methods_by_images[frozenset(method.metrics_by_image)].append(method)
    groups = [
        sorted(group, key=lambda method: names.index(method.name)) for group in methods_by_images.values()
    ]
    _check_comparable(groups)
    blocks = [_create_block(_disambiguate_names(group)) for group in groups]
    tested_rows = [row for block in blocks for row in block.rows[1:]]
    p_values = [row.uncorrected_p_value for row in tested_rows if row.uncorrected_p_value is not None]
    for row, corrected in zip(tested_rows, statistics.apply_holm_correction(p_values), strict=True):
        row.p_value = corrected
    return blocks


def _check_comparable(groups: Sequence[Sequence[MethodResult]]) -> None:
    """Raises UserError if different image sets have the same label, or no two methods can be paired."""
    for group, other_group in itertools.combinations(groups, 2):
        for first, second in itertools.product(group, other_group):
            if _strip_image_count(first.data_label) == _strip_image_count(second.data_label):
                raise UserError(
                    f"{_describe_mismatch(first, second)} Evaluate both on the same data. If these are two "
                    "datasets, give their directories different names."
                )
    first, *baselines = [group[0] for group in groups]
    others = [method for method in baselines if method.name != first.name]
    if others and all(len(group) == 1 for group in groups):
        raise UserError(
            f"{_describe_mismatch(first, others[0])} Evaluate both on the same data and split. For one model "
            "on several datasets, give them one name, as in --input=NAME=DIRECTORY."
        )


def _strip_image_count(data_label: str) -> str:
    return re.sub(r", \d+( of \d+)? images$", "", data_label)


def _describe_mismatch(first: MethodResult, second: MethodResult) -> str:
    example = min(first.metrics_by_image.keys() ^ second.metrics_by_image.keys())
    return (
        f"{first.name} ({first.data_label}) and {second.name} ({second.data_label}) scored different images or "
        f"ground truth, such as {example.id}."
    )


def _disambiguate_names(methods: Sequence[MethodResult]) -> list[MethodResult]:
    """Replaces a duplicate name with the end of its path, or numbers it. Published tables get no full path."""
    names = [method.name for method in methods]
    for depth in (1, 2):
        tails = ["/".join(method.path.resolve().parts[1:][-depth:]) for method in methods]
        names = [
            tail if names.count(name) > 1 and tails.count(tail) == 1 else name
            for name, tail in zip(names, tails, strict=True)
        ]
    return [
        dataclasses.replace(method, name=f"{name} ({number})" if names.count(name) > 1 else name)
        for number, (method, name) in enumerate(zip(methods, names, strict=True), start=1)
    ]


def _create_block(methods: Sequence[MethodResult]) -> ComparisonBlock:
    # One set of images can have several labels, and each may name a protocol.
    data_label = " = ".join(dict.fromkeys(method.data_label for method in methods))
    return ComparisonBlock(data_label, [_create_row(method, methods[0]) for method in methods])


def _create_row(method: MethodResult, baseline: MethodResult) -> ComparisonRow:
    summaries, model = method.summaries, method.summaries[0]["model"]
    training_leaks = {id for summary in summaries for id in summary["overlap"] or ()}
    validation_leaks = {id for summary in summaries for id in summary["validation_overlap"] or ()}
    is_checked = all(summary["overlap_is_complete"] for summary in summaries)
    is_validation_checked = is_checked and all(
        summary["validation_overlap"] is not None for summary in summaries
    )
    seconds = [evaluation.read_training_seconds() for evaluation in method.evaluations]
    row = ComparisonRow(
        method,
        parameter_count=model.get("parameters"),
        mac_count=model.get("macs"),
        training_seconds=fmean(filter(None, seconds)) if all(seconds) else None,
        image_size=summaries[0]["image_size"],
        run_ious=[summary["per_image"]["iou"] for summary in summaries],
        training_leak_count=len(training_leaks) if training_leaks or is_checked else None,
        validation_leak_count=len(validation_leaks) if validation_leaks or is_validation_checked else None,
        resized_count=sum(
            summary["resized_predictions"]["count"] for summary in summaries if summary["resized_predictions"]
        ),
        per_image=statistics.estimate_means(list(method.metrics_by_image.values())),
        pooled={
            name: fmean(summary["pooled"][name] for summary in summaries) for name in summaries[0]["pooled"]
        },
        differences={},
        uncorrected_p_value=None,
    )
    if method is not baseline:
        differences = [
            {name: value - baseline.metrics_by_image[key][name] for name, value in values.items()}
            for key, values in method.metrics_by_image.items()
        ]
        row.differences = statistics.estimate_means(differences)
        row.uncorrected_p_value = statistics.compute_wilcoxon_p_value(
            [difference[TESTED_METRIC] for difference in differences]
        )
    return row
