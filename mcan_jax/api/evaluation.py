"""`evaluate` and `calibrate`: score a model or a directory of masks, and fit a model's level to a dataset."""

from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from lesion_io import progress
from lesion_io.errors import UserError
from mcan_jax import bundled
from mcan_jax.api import configs
from mcan_jax.api.models import check_new_file_path
from mcan_jax.config import loading
from mcan_jax.config.origin import get_origin, get_user_settings
from mcan_jax.config.overrides import Overrides, filter_predict_overrides
from mcan_jax.data.click_encoding import accepts_clicks
from mcan_jax.evaluation import groups, plans
from mcan_jax.evaluation.calibration import CalibrationResult, calibrate_level
from mcan_jax.evaluation.clicks import MAX_CLICK_COUNT
from mcan_jax.evaluation.runner import EvaluationOptions
from mcan_jax.report.results import EvaluationResult, report_evaluation
from mcan_jax.storage.run import Run
from mcan_jax.storage.sources import ModelSource, find_run, open_model
from tfds_isic.manifest import SPLITS

OptionalStrings = str | Sequence[str] | None


@progress.log_to_stderr()
def evaluate(
    model: ModelSource | Sequence[ModelSource] | None = None,
    config: ConfigDict | None = None,
    *,
    split: str = "test",
    predictions: str | Path | None = None,
    output: str | Path | None = None,
    by: OptionalStrings = None,
    save: OptionalStrings = None,
    clicks: int | None = None,
    overrides: Overrides | None = None,
    trust_model_code: bool = False,
) -> EvaluationResult:
    """Scores a model or any tool's masks, and writes `metrics.json`, `per_image.csv` and `report.html`.

    Args:
        model: A run or its directory, a model file, or a bundled model's name. None is the default model, and
            a list is an ensemble.
        config: Selects the data. It is optional for a run on its own data. All other settings come from the
            model, except the `predict` fields that you have set.
        split: "train", "val", "test" or "all".
        predictions: A directory of masks to score instead of a model.
        output: The output directory. The default is named after the model, the data and the split.
        by: "FILE:COLUMN" or a list of them, for the scores of each value in a CSV column. "diagnosis" uses
            the diagnoses that were published with the dataset.
        save: "masks" also writes the masks, and thumbnails for the figure of `compare`.
        clicks: Also reports the IoU after each of this many simulated clicks, from 1 to 20, as `clicks`. It
            requires a model that accepts points.
        overrides: `predict` fields. For a run without `config`, also `data.source` if the data has moved.
        trust_model_code: Whether to import model code that only the stored model references.

    Returns:
        The scores, such as `per_image["iou"]`. They render as a table in a notebook.

    Raises:
        UserError: If the split is missing, or the model's code is untrusted or has been edited.
        DataError: If the data or the masks cannot be read.

    Example:
        >>> scores = mcan_jax.evaluate("bundled", mcan_jax.get_config("mcan:ph2"), split="all")
        >>> scores.count
        200
    """
    if split not in (*SPLITS, "all"):
        raise UserError(f"There is no split '{split}'. Choose from: {', '.join(SPLITS)}, all.")
    if model and predictions:
        raise UserError("Pass either model or predictions, not both.")
    if clicks and predictions:
        raise UserError(
            "Saved masks cannot respond to clicks. Pass --model instead of --predictions, or remove --clicks."
        )
    sources = (
        list(model)
        if isinstance(model, Sequence) and not isinstance(model, str)
        else [model or bundled.DEFAULT_MODEL]
    )
    if not sources:
        raise UserError("The list of models is empty. Pass at least one.")
    options, overrides = _parse_options(output, by, save, clicks), overrides or {}

    if config is None:
        if len(sources) > 1 or not (run := find_run(sources[0])):
            raise UserError('Pass a config that selects the data, such as get_config("mcan:isic2017").')
        config = configs.load_run_config(run, overrides, trust_model_code=trust_model_code)
        return report_evaluation(_plan_run_evaluation(run, config, split, options, trust_model_code), options)

    config = loading.resolve_config(config)
    if predictions:
        plan = plans.plan_mask_evaluation(Path(predictions).expanduser(), config.data, split)
    else:
        models = _open_models(sources, config, overrides, options, trust_model_code)
        source_run = plans.find_run_on_source(models, config.data)
        if source_run:
            source_run.copy_split_settings_to(config)
        plan = plans.plan_model_evaluation(models, config.data, split, source_run=source_run)
    return report_evaluation(plan, options)


def evaluate_run(
    run: Run,
    config: ConfigDict,
    *,
    split: str | None = None,
    output: Path | None = None,
    by: OptionalStrings = None,
    save: OptionalStrings = None,
    clicks: int | None = None,
    trust_model_code: bool = False,
) -> EvaluationResult:
    """Scores `run` on its training dataset, and raises UserError for any other. The rest is as for `evaluate`.

    `config` must be resolved. It only locates the data, because its recipe may have changed since the run.
    `split` defaults to test, or to val if there is no test split.
    """
    options = _parse_options(output, by, save, clicks)
    return report_evaluation(_plan_run_evaluation(run, config, split, options, trust_model_code), options)


@progress.log_to_stderr()
def calibrate(
    model: ModelSource, config: ConfigDict, path: str | Path, *, trust_model_code: bool = False
) -> CalibrationResult:
    """Saves a copy of a model whose `predict.level` best matches your masks. It changes no weights.

    Args:
        model: A bundled model's name, a model file, a run or its directory.
        config: Selects the data. Its train and val splits select the level, and its test split is not read.
        path: The new `.safetensors` file.
        trust_model_code: Whether to import model code that only the stored model references.

    Returns:
        The selected `level`, with `iou_before` and `iou_after`.

    Example:
        >>> config = mcan_jax.get_config("mcan:folder", {"data.source": "ten_of_our_masks"})
        >>> mcan_jax.calibrate("bundled-large", config, "ours.safetensors").level
    """
    path, config = check_new_file_path(path, suffixes=(".safetensors",)), loading.resolve_config(config)
    trained = open_model(model, configs.create_trust(config, trust_model_code))
    return calibrate_level(trained.with_overrides(_get_predict_settings(config)), config.data, path)


def _parse_options(
    output: str | Path | None, by: OptionalStrings, save: OptionalStrings, clicks: int | None
) -> EvaluationOptions:
    """Raises UserError for an invalid option, before the data is prepared."""
    column_specs = [by] if isinstance(by, str) else list(by or ())
    for spec in column_specs:
        if spec != groups.DIAGNOSIS:
            groups.parse_column_spec(spec)
    kinds = {kind.strip().lower() for kind in (save.split(",") if isinstance(save, str) else save or ())}
    if unsupported := sorted(kinds - {"masks", ""}):
        raise UserError(
            f"An evaluation can save only masks, not {unsupported[0]}. For that, use --mode=predict."
        )
    if clicks is not None and clicks not in range(1, MAX_CLICK_COUNT + 1):
        raise UserError(f"clicks must be an integer from 1 to {MAX_CLICK_COUNT}, but got {clicks!r}.")
    output_directory = Path(output).expanduser() if output else None
    return EvaluationOptions(output_directory, column_specs, "masks" in kinds, int(clicks or 0))


def _plan_run_evaluation(
    run: Run, config: ConfigDict, split: str | None, options: EvaluationOptions, trust_model_code: bool
) -> plans.EvaluationPlan:
    (model,) = _open_models([run], config, {}, options, trust_model_code)
    overridden = [field for field in get_origin(config).overridden_fields if not field.startswith("predict.")]
    run.check_config(config, fields=["data.name", "model.name", *overridden])
    run.copy_split_settings_to(config)
    return plans.plan_run_evaluation(model, config.data, split)


def _open_models(
    sources: Sequence[ModelSource],
    config: ConfigDict,
    overrides: Overrides,
    options: EvaluationOptions,
    trust_model_code: bool,
) -> list[plans.NamedModel]:
    trust, settings = configs.create_trust(config, trust_model_code), _get_predict_settings(config)
    models = [plans.open_named_model(source, trust, {**settings, **overrides}) for source in sources]
    for model in models:
        if options.click_count and not accepts_clicks(model.trained.config.model):
            raise UserError(
                f"--clicks requires a model that was trained with model.clicks=True, and {model.name} was not. "
                "Remove --clicks, or evaluate such a model."
            )
    return models


def _get_predict_settings(config: ConfigDict) -> Overrides:
    """Returns the `predict` fields that the user has set, which override the model's."""
    return filter_predict_overrides(get_user_settings(config))
