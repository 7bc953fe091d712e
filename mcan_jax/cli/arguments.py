"""Parses the command line, and rejects flags that conflict or would have no effect."""

import argparse
import collections
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import mcan_jax

OVERRIDE_PREFIX = "--config."
REPEATABLE_FLAGS = ("--model", "--input", "--by", "--variant")
MAX_PORT = 65535
EPILOG = """\
Set any config field as --config.FIELD=VALUE, such as --config.train.epochs=20. --list-fields describes them.
A trained model takes the predict fields, such as --config.predict.threshold=0.4.

examples:
  %(prog)s --mode=predict --input=images          write masks, with the default model
  %(prog)s --mode=review --input=images           check, correct and measure them in a browser
  %(prog)s --mode=batch --input=a.zip --output=b  write Parquet shards, with Ray
  %(prog)s --mode=serve --port=8000               serve POST /predict
  %(prog)s --mode=export --output=model.onnx      export the default model
  %(prog)s --config=mcan                          train on synthetic lesions, offline
  %(prog)s --config=mcan --mode=eval              evaluate that run
  %(prog)s --config=mcan:isic2017                 download, prepare and train
  %(prog)s --config=mcan:isic2018 --mode=prepare  only prepare and check the data
  %(prog)s --mode=compare --input=a --input=b     compare evaluations
  %(prog)s --config=mcan:isic2017 --mode=ablate   train and compare the paper's variants

  %(prog)s --config=unet:isic2017 --config.model.name=my_nets:Tiny
  %(prog)s --config=mcan:isic2017 --mode=eval --predictions=masks
  %(prog)s --config=mcan:ph2 --mode=eval --model=bundled --by=diagnoses.csv:diagnosis --save=masks
  %(prog)s --config=mcan:folder --config.data.source=my_data --mode=eval --model=bundled --split=all
  %(prog)s --config=mcan:folder --config.data.source=my_data --config.train.init_from=bundled
"""

DISTRIBUTED_FLAGS = ("coordinator", "coordinator_timeout", "processes", "process")
RUN_FLAGS = ("config", "workdir", "trust_model_code", *DISTRIBUTED_FLAGS)
PREDICTION_FLAGS = (
    *("model", "input", "output", "save", "mm_per_pixel", "trust_model_code"),
    *("crop_margin", "crop_square", "crop_size", "crop_format"),
)
FLAGS_BY_MODE = {
    "train": RUN_FLAGS,
    "eval": (*RUN_FLAGS, "model", "predictions", "split", "output", "by", "save", "clicks"),
    "predict": (*PREDICTION_FLAGS, "remove_scale"),
    "batch": (*PREDICTION_FLAGS, "image_column", "ray_address"),
    "review": ("model", "input", "output", "mm_per_pixel", "host", "port", "no_browser", "trust_model_code"),
    "serve": ("model", "host", "port", "trust_model_code"),
    "export": ("model", "output", "data_title", "half", "model_card", "trust_model_code"),
    "calibrate": ("config", "model", "output", "trust_model_code"),
    "prepare": ("config", "workdir", "output"),
    "compare": ("input", "output", "cases"),
    "ablate": ("config", "variant", "seeds", "output", *DISTRIBUTED_FLAGS),
}


class _ListFieldsAction(argparse.Action):
    @override
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        from mcan_jax.config.fields import format_field_help  # Kept out of the start-up of --help.

        print(format_field_help())
        parser.exit()


def parse_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the flags, and the `--config.FIELD` overrides by field name."""
    parser = _create_parser()
    flag_counts = collections.Counter(each.partition("=")[0] for each in arguments if each.startswith("--"))
    if repeated := [flag for flag, count in flag_counts.items() if count > 1 and flag not in REPEATABLE_FLAGS]:
        parser.error(f"{repeated[0]} is given more than once. Keep one.")
    override_flags = [flag for flag in flag_counts if flag.startswith(OVERRIDE_PREFIX)]
    for flag in override_flags:
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    overrides = {flag.removeprefix(OVERRIDE_PREFIX): vars(options).pop(flag) for flag in override_flags}
    if error := _find_usage_error(options, overrides) or _find_distributed_error(options):
        parser.error(error)
    if options.mode != "batch":  # Its addresses may be URIs, whose double slash `Path` would collapse.
        options.input = options.input and list(map(_parse_path, options.input))
        options.output = None if options.output is None else _parse_path(options.output)
    return options, overrides


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Segments skin lesions in images, and trains and evaluates segmentation models.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"mcan-jax {mcan_jax.__version__}")
    add(
        "--list-fields",
        action=_ListFieldsAction,
        nargs=0,
        help="print each config field with its default, range and meaning",
    )
    add("--mode", choices=FLAGS_BY_MODE, default="train", help="the command to run (default: train)")
    add("--config", metavar="CONFIG[:DATA]", help="a config file or built-in name, and optionally a dataset")
    add("--workdir", type=_parse_path, help="the run directory (default: under runs/, named after the command)")
    add(
        "--model",
        action="append",
        help="a run directory, a model file, hf://OWNER/NAME[@REVISION], bundled-large or bundled; "
        "repeat it for an ensemble",
    )
    add(
        "--input",
        action="append",
        help="images to predict or review; for batch also archives, Parquet files and URIs; or an evaluation "
        "to compare, as [NAME=]DIRECTORY; repeatable",
    )
    add("--predictions", type=_parse_path, metavar="DIRECTORY", help="any tool's masks, for eval to score")
    add("--output", help="the output directory, or the file that export or calibrate writes")
    add(
        "--save",
        metavar="KINDS",
        help="also write any of: overlays,crops,probability,coco,labelme; for eval: masks",
    )
    add(
        "--crop-margin",
        type=float,
        metavar="FRACTION",
        help="a crop's padding, relative to the lesion's longer side (default: 0.15); each --crop flag "
        "implies --save=crops",
    )
    add("--crop-square", action="store_true", help="extend each crop to a square")
    add("--crop-size", type=int, metavar="PIXELS", help="resize each crop to a square of exactly this size")
    add("--crop-format", metavar="png|jpeg", help="the file format of the crops (default: png)")
    add("--image-column", metavar="NAME", help="the Parquet column that has the images (default: image)")
    add("--ray-address", metavar="HOST:PORT", help="a Ray cluster, or auto (default: only this machine)")
    add(
        "--by",
        action="append",
        metavar="FILE:COLUMN",
        help="also score each value of a CSV file's column; --by=diagnosis needs no file; repeatable",
    )
    add("--clicks", type=int, metavar="COUNT", help="also report the IoU after each of COUNT simulated clicks")
    add(
        "--cases",
        metavar="RULE[:COUNT]|IDS",
        help="the rows of compare's figure: spread, worst, best, disputed, or comma-separated ids",
    )
    add(
        "--mm-per-pixel",
        type=float,
        metavar="MM",
        help="the scale of this command's inputs; a DICOM file's own or a manual scale takes precedence",
    )
    add(
        "--remove-scale",
        metavar="SOURCES",
        help="remove the inputs' scales from these sources: manual, argument, dicom, command, shared, or all",
    )
    add("--host", help="the address to bind (default: 127.0.0.1); any but loopback requires a token")
    add("--port", type=int, help="the port, or 0 for a free one (default: 8000 for serve, 8765 for review)")
    add("--no-browser", action="store_true", help="print the review page's URL without opening it")
    add("--data-title", metavar="TEXT", help="the name of the training data in an exported model")
    add("--half", action="store_true", help="export a safetensors file's weights as float16")
    add("--model-card", action="store_true", help="also export README.md, for the Hugging Face hub")
    add("--split", choices=("train", "val", "test", "all"), help="the split to evaluate (default: test)")
    add(
        "--variant",
        action="append",
        type=_parse_variant,
        metavar="'NAME[: FIELD=VALUE ...]'",
        help="an ablation variant and its config overrides; the first is the baseline (default: the paper's)",
    )
    add("--seeds", type=int, metavar="COUNT", help="the number of runs of each ablation variant (default: 2)")
    add("--trust-model-code", action="store_true", help="import the code that a run or model file references")
    add("--coordinator", metavar="HOST:PORT", help="the address of process 0, or auto on a cluster")
    add(
        "--coordinator-timeout",
        type=int,
        metavar="SECONDS",
        help="how long to wait for the other processes (default: 60)",
    )
    add("--processes", type=int, metavar="COUNT", help="the number of processes")
    add("--process", type=int, metavar="INDEX", help="the index of this process, from 0")
    return parser


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_variant(text: str) -> tuple[str, dict[str, str]]:
    name, _, settings = text.partition(":")
    assignments = [setting.partition("=") for setting in shlex.split(settings)]
    if "=" in name or not all(separator for _, separator, _ in assignments):
        raise argparse.ArgumentTypeError(
            f"expected a name and space-separated overrides, as in 'Dice: train.loss=dice', not '{text}'"
        )
    return name.strip(), {field.removeprefix(OVERRIDE_PREFIX): value for field, _, value in assignments}


def _find_usage_error(options: argparse.Namespace, overrides: dict[str, str]) -> str | None:
    mode, flags = options.mode, FLAGS_BY_MODE[options.mode]
    for flag, value in vars(options).items():
        if flag not in (*flags, "mode") and value is not None and value is not False:
            modes = [name for name, mode_flags in FLAGS_BY_MODE.items() if flag in mode_flags]
            return f"--{flag.replace('_', '-')} goes with --mode={' or '.join(modes)}"
    training_fields = [field for field in overrides if not field.startswith("predict.")]
    if mode == "compare" and (overrides or not options.input):
        return "name the evaluations and no config field, as in --input=eval_a --input=eval_b"
    if "config" not in flags and training_fields:
        return f"a trained model takes only predict fields, not {training_fields[0]}"
    if "config" in flags and not options.config and (not options.workdir or mode == "prepare"):
        return "name a config, such as --config=mcan"
    if sum(map(bool, (options.model, options.workdir, options.predictions))) > 1:
        return "give only one of --model, --workdir and --predictions"
    if ignored_fields := _find_ignored_fields(options, overrides):
        return f"the model or the masks have their own settings, so {ignored_fields[0]} would have no effect"
    if options.seeds is not None and options.seeds < 1:
        return "--seeds must be 1 or more"
    if len(dict(options.variant or ())) < len(options.variant or ()):
        return "each --variant needs a name of its own"
    if len(options.model or ()) > 1 and mode not in ("predict", "batch", "serve", "eval"):
        return "only --mode=predict, batch, serve or eval takes several models"
    if not 0 <= (options.port or 0) <= MAX_PORT:
        return f"--port must be from 0 to {MAX_PORT}"
    if mode == "predict" and not options.input:
        return "name the images, as in --input=images"
    if mode == "batch" and not (options.input and all(options.input) and options.output):
        return "name the images and a directory, as in --input=images.zip --output=results"
    if mode == "export" and not options.output:
        return "name the file, as in --output=model.onnx or --output=model.safetensors"
    if mode == "calibrate" and not options.output:
        return "name the file, as in --output=calibrated.safetensors"
    return None


def _find_ignored_fields(options: argparse.Namespace, overrides: dict[str, str]) -> list[str]:
    if options.predictions:
        return [field for field in overrides if not field.startswith("data.")]
    if options.mode == "calibrate" or (options.mode == "eval" and options.model):
        # Naming a custom model or block marks its code as trusted.
        used_prefixes = ("data.", "predict.", "model.name", "model.skip_block", "model.stage_block")
        return [each for each in overrides if not each.startswith(used_prefixes) or each == "data.image_size"]
    return []


def _find_distributed_error(options: argparse.Namespace) -> str | None:
    numbers = (options.process, options.processes)
    has_valid_index = None not in numbers and 0 <= options.process < options.processes
    if options.coordinator not in (None, "auto") and not (has_valid_index and ":" in options.coordinator):
        return "--coordinator=HOST:PORT needs --processes=COUNT, and --process=INDEX from 0 to COUNT − 1"
    timeout = options.coordinator_timeout
    if not options.coordinator and (numbers != (None, None) or timeout is not None):
        return "--processes, --process and --coordinator-timeout go with --coordinator"
    if timeout is not None and timeout < 1:
        return "--coordinator-timeout must be 1 or more"
    return None
