"""`compare`: tables and figures that compare evaluations."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lesion_io.errors import UserError
from mcan_jax.evaluation import comparison_inputs
from mcan_jax.evaluation.comparison import compare_methods
from mcan_jax.evaluation.comparison_inputs import MethodInput
from mcan_jax.report.results import ComparisonResult, EvaluationResult, report_comparison
from mcan_jax.storage.run import Run

EvaluationLike = EvaluationResult | Run | str | Path


def compare(
    evaluations: Sequence[EvaluationLike] | Mapping[str, EvaluationLike | Sequence[EvaluationLike]],
    *,
    output: str | Path | None = None,
    cases: str | Sequence[str] | None = None,
) -> ComparisonResult:
    """Compares methods in one block per dataset, with each method's paired difference from the first.

    Args:
        evaluations: Results of `evaluate`, or directories: of an evaluation, a run, or the seeds or folds of
            one method. In a dict, the keys name the rows, and a list contains one method's datasets or seeds.
        output: The directory for the tables and the figures. The default is under `runs/compare/`.
        cases: The rows of the figure, which requires evaluations with `save="masks"`. Either a list of ids,
            or a rule with an optional count: "spread" (the default), "worst", "best" or "disputed:8".

    Raises:
        UserError: If evaluations of one dataset scored different images or ground truth.

    Example:
        >>> mcan_jax.compare({"MCAN": scores, "Mine": my_scores}).rows[1]["p_value"]
        >>> mcan_jax.compare({"MCAN": [on_isic, on_ph2], "Mine": [mine_on_isic, mine_on_ph2]}, cases="worst")
    """
    if isinstance(evaluations, Mapping):
        methods = [_create_method_input(str(name), items) for name, items in evaluations.items()]
    else:
        inputs = [
            MethodInput(item.summary["model"]["run"], [item.folder])
            if isinstance(item, EvaluationResult)
            else _get_directory(item)
            for item in _to_list(evaluations)
        ]
        methods = comparison_inputs.parse_method_inputs(inputs)
    blocks = compare_methods(comparison_inputs.read_methods(methods))
    directory = Path(output or comparison_inputs.get_default_comparison_directory(methods)).expanduser()
    return report_comparison(blocks, directory, cases=cases)


def _create_method_input(name: str, evaluations: EvaluationLike | Sequence[EvaluationLike]) -> MethodInput:
    if not (items := _to_list(evaluations)):
        raise UserError(f"{name} has no evaluation. Pass at least one.")
    return MethodInput(name, list(map(_get_directory, items)))


def _to_list(evaluations: EvaluationLike | Sequence[EvaluationLike]) -> list[EvaluationLike]:
    return [evaluations] if isinstance(evaluations, EvaluationLike) else list(evaluations)


def _get_directory(evaluation: EvaluationLike) -> Path:
    return evaluation.folder if isinstance(evaluation, EvaluationResult) else Path(evaluation).expanduser()
