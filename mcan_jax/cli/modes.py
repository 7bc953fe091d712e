"""One function for each `--mode`, which calls the API and returns the result to print.

Each imports its own dependencies lazily, so that prediction starts without JAX, TFDS or FastAPI.
"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

import mcan_jax
from mcan_jax import bundled
from mcan_jax.config.overrides import Overrides
from mcan_jax.geometry.crops import CropOptions, create_crop_options
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store.bulk_prediction import predict_all

DEFAULT_OUTPUT_DIRECTORY = Path("predictions")
REVIEW_PORT, SERVE_PORT = 8765, 8000


def train(options: Namespace, overrides: Overrides) -> object:
    config = _load_config(options, overrides)
    run = mcan_jax.train(config, options.workdir, trust_model_code=options.trust_model_code)
    return _evaluate_run(run.folder, config, options)


def evaluate(options: Namespace, overrides: Overrides) -> object:
    from mcan_jax.api import configs

    config = _load_config(options, overrides)
    if options.model or options.predictions:
        return mcan_jax.evaluate(
            options.model,
            config,
            split=options.split or "test",
            predictions=options.predictions,
            output=options.output,
            by=options.by,
            save=options.save,
            clicks=options.clicks,
            trust_model_code=options.trust_model_code,
        )
    workdir = options.workdir or configs.get_default_workdir(config)
    if not options.workdir and not workdir.exists():  # The `predict` overrides are only for this evaluation.
        workdir = configs.get_default_workdir(config, without="predict")
    options.split = options.split or "test"
    return _evaluate_run(workdir, config, options)


def predict(options: Namespace, overrides: Overrides) -> object:
    summary = predict_all(
        _load_predictor(options, overrides),
        options.input,
        options.output or DEFAULT_OUTPUT_DIRECTORY,
        save=options.save,
        mm_per_pixel=options.mm_per_pixel,
        crop=_create_crop_options(options),
        remove_scale=options.remove_scale,
    )
    return summary.check()


def run_batch(options: Namespace, overrides: Overrides) -> object:
    from mcan_jax.api.batch import run_batch_job

    predictor = mcan_jax.BatchPredictor(
        options.model or bundled.DEFAULT_MODEL,
        options.image_column or "image",
        save=options.save,
        crop=_create_crop_options(options),
        mm_per_pixel=options.mm_per_pixel,
        overrides=overrides,
        trust_model_code=options.trust_model_code,
        thread_count=1,  # Ray runs one task on each CPU.
    )
    return run_batch_job(predictor, options.input, options.output, ray_address=options.ray_address)


def run_review(options: Namespace, overrides: Overrides) -> object:
    from mcan_jax.server.listener import Listener
    from mcan_jax.server.review.app import ReviewSession, serve_review

    uses_default_port = options.port is None  # A fixed default lets an open page reconnect after a restart.
    listener = Listener(
        options.host,
        REVIEW_PORT if uses_default_port else options.port,
        fallback_to_free_port=uses_default_port,
    )
    session = ReviewSession(
        options.input or (),
        options.output or DEFAULT_OUTPUT_DIRECTORY,
        model=options.model and options.model[0],
        overrides=overrides,
        trust_model_code=options.trust_model_code,
        mm_per_pixel=options.mm_per_pixel,
    )
    serve_review(session, listener, open_browser=not options.no_browser)
    return "Stopped."


def serve(options: Namespace, overrides: Overrides) -> object:
    from mcan_jax.server import prediction_api
    from mcan_jax.server.listener import Listener

    listener = Listener(options.host, SERVE_PORT if options.port is None else options.port)
    prediction_api.serve_predictions(_load_predictor(options, overrides), listener)
    return "Stopped."


def export(options: Namespace, overrides: Overrides) -> object:
    path = mcan_jax.export(
        _get_model_source(options),
        options.output,
        data_title=options.data_title,
        half=options.half,
        model_card=options.model_card,
        overrides=overrides,
        trust_model_code=options.trust_model_code,
    )
    return f"Written to {path}"


def calibrate(options: Namespace, overrides: Overrides) -> object:
    config = _load_config(options, overrides)
    return mcan_jax.calibrate(
        _get_model_source(options), config, options.output, trust_model_code=options.trust_model_code
    )


def prepare(options: Namespace, overrides: Overrides) -> object:
    return mcan_jax.prepare(_load_config(options, overrides), output=options.output)


def compare(options: Namespace, overrides: Overrides) -> object:
    return mcan_jax.compare(options.input, output=options.output, cases=options.cases)


def ablate(options: Namespace, overrides: Overrides) -> object:
    config, variants = _load_config(options, overrides), options.variant and dict(options.variant)
    return mcan_jax.ablate(config, variants, seeds=options.seeds or 2, output=options.output)


def _load_config(options: Namespace, overrides: Overrides) -> ConfigDict:
    from mcan_jax.api import configs
    from mcan_jax.storage.run import Run

    if options.config:
        return mcan_jax.get_config(options.config, overrides)
    return configs.load_run_config(Run(options.workdir), overrides, trust_model_code=options.trust_model_code)


def _load_predictor(options: Namespace, overrides: Overrides) -> Predictor:
    return mcan_jax.load(*options.model or (), overrides=overrides, trust_model_code=options.trust_model_code)


def _create_crop_options(options: Namespace) -> CropOptions | None:
    return create_crop_options(
        margin=options.crop_margin,
        square=options.crop_square or None,
        size=options.crop_size,
        format=options.crop_format,
    )


def _get_model_source(options: Namespace) -> str:
    return options.model[0] if options.model else bundled.DEFAULT_MODEL


def _evaluate_run(workdir: Path, config: ConfigDict, options: Namespace) -> object:
    from mcan_jax.api.evaluation import evaluate_run
    from mcan_jax.storage.run import Run

    return evaluate_run(
        Run(workdir),
        config,
        split=options.split,
        output=options.output,
        by=options.by,
        save=options.save,
        clicks=options.clicks,
        trust_model_code=options.trust_model_code,
    )


MODES: dict[str, Callable[[Namespace, Overrides], object]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "batch": run_batch,
    "review": run_review,
    "serve": serve,
    "export": export,
    "calibrate": calibrate,
    "prepare": prepare,
    "compare": compare,
    "ablate": ablate,
}
