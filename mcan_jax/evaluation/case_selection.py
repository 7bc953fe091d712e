"""Selects the images for a comparison figure: by id, or by a rule that is symmetric in the methods."""

import csv
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from lesion_io.errors import UserError
from mcan_jax.evaluation.comparison import ComparisonBlock
from mcan_jax.evaluation.stored_evaluations import ImageKey

RULE_DESCRIPTIONS = {
    "spread": "evenly spaced from best to worst by the models' mean IoU",
    "worst": "those with the lowest mean IoU over the models",
    "best": "those with the highest mean IoU over the models",
    "disputed": "those on which the models' IoUs differ most",
}
DEFAULT_RULE, DEFAULT_CASE_COUNT, MAX_CASE_COUNT = "spread", 5, 30


class CaseSelection(NamedTuple):
    images: list[ImageKey]  # Empty if the block contains none of the requested ids.
    description: str


def select_cases(blocks: Sequence[ComparisonBlock], cases: str | Sequence[str] | None) -> list[CaseSelection]:
    """Returns one selection per block. `cases` is "RULE", "RULE:COUNT", or ids as a list or with commas."""
    if cases is None or isinstance(cases, str):
        rule, _, count = (cases or DEFAULT_RULE).partition(":")
        if rule in RULE_DESCRIPTIONS:
            return [_select_by_rule(block, rule, _parse_case_count(count)) for block in blocks]
    known_ids = {key.id for block in blocks for key in block.rows[0].method.metrics_by_image}
    ids = _parse_ids(cases, known_ids) if isinstance(cases, str) else list(cases or ())
    if unknown_ids := [id for id in ids or [""] if id not in known_ids]:
        raise UserError(
            f"No evaluation has the id '{unknown_ids[0]}'. --cases takes comma-separated ids, such as "
            f"{min(known_ids)}, or a rule with a count, as in worst:8. The rules are: "
            f"{', '.join(RULE_DESCRIPTIONS)}."
        )
    _parse_case_count(str(len(ids)))
    return [_select_by_id(block, list(dict.fromkeys(ids))) for block in blocks]


def _parse_ids(text: str, known_ids: set[str]) -> list[str]:
    """Parses `text` as CSV, so an id that contains a comma can be quoted."""
    if text in known_ids:
        return [text]
    return [
        id.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for id in row if id.strip()
    ]


def _parse_case_count(text: str) -> int:
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_CASE_COUNT):
        raise UserError(f"--cases must select from 1 to {MAX_CASE_COUNT} cases, but got {text}.")
    return int(text or DEFAULT_CASE_COUNT)


def _select_by_id(block: ComparisonBlock, ids: Sequence[str]) -> CaseSelection:
    images = [key for id in ids for key in block.rows[0].method.metrics_by_image if key.id == id]
    return CaseSelection(images, "Cases: selected by id.")


def _select_by_rule(block: ComparisonBlock, rule: str, count: int) -> CaseSelection:
    ious = {
        key: [row.method.metrics_by_image[key]["iou"] for row in block.rows]
        for key in block.rows[0].method.metrics_by_image
    }
    best_first = sorted(ious, key=lambda key: -fmean(ious[key]))
    count = min(count, len(ious))
    if rule == "spread":
        quantiles = np.linspace(0, 1, count) if count > 1 else [0.5]
        images = [best_first[round(quantile * (len(ious) - 1))] for quantile in quantiles]
    elif rule == "disputed":
        images = sorted(ious, key=lambda key: min(ious[key]) - max(ious[key]))[:count]
    else:
        images = best_first[:count] if rule == "best" else best_first[::-1][:count]
    return CaseSelection(images, f"Cases: {count} of {len(ious)}, {RULE_DESCRIPTIONS[rule]}.")
