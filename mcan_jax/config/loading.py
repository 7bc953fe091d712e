"""Loads `RECIPE:DATASET` and its overrides into a resolved, validated config, and names its run."""

import hashlib
import re
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.bundled import BUNDLED_MODELS
from mcan_jax.config import optimizers
from mcan_jax.config.building import build_model
from mcan_jax.config.fields import (
    BLOCK_FIELDS,
    DEFAULT_OPTIMIZER,
    OPERATIONAL_FIELDS,
    flatten_config,
    split_list_field,
    validate_fields,
)
from mcan_jax.config.origin import ConfigOrigin, get_origin, get_user_settings, with_origin
from mcan_jax.config.overrides import Overrides, apply_overrides
from mcan_jax.data import sources
from mcan_jax.models import losses
from mcan_jax.models.interface import get_variable_shapes

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them beside it.
BUILT_IN_CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "configs").is_dir() else PACKAGE_DIRECTORY.parent
) / "configs"
PATH_FIELDS = ("data.source", "data.groups")
MODEL_SOURCE_FIELDS = ("train.init_from", "train.teacher")
MAX_FINE_TUNING_EPOCHS = 20
FINE_TUNING_LEARNING_RATE_RATIO = 0.125
MAX_RUN_NAME_LENGTH = 120


def load_config(specification: str, overrides: Overrides) -> ConfigDict:
    """Runs the config file that `specification` names, applies `overrides`, and resolves the result."""
    path, dataset_name = _parse_specification(specification)
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        config = get_config(dataset_name) if dataset_name else get_config()
    except UserError:
        raise
    except Exception as error:  # The file is user code, which can raise anything.
        raise UserError(f"get_config() in {path} failed. {type(error).__name__}: {error}") from error
    origin = ConfigOrigin(path.stem, flatten_config(config), (), {})
    return resolve_config(apply_overrides(with_origin(config.lock(), origin), overrides))


def resolve_config(config: ConfigDict) -> ConfigDict:
    """Returns a validated copy of `config`, with absolute paths and the derived defaults."""
    values, derived_defaults = flatten_config(config), _derive_defaults(config)
    fields = [*PATH_FIELDS, *(field for field in MODEL_SOURCE_FIELDS if _is_model_path(values[field]))]
    paths = {field: str(Path(values[field]).expanduser().resolve()) for field in fields if values[field]}
    paths["data.also"] = sources.resolve_source_paths(config.data.also)
    origin = get_origin(config)
    # A default that was derived from a setting must not outlive that setting.
    user_fields = get_user_settings(config).keys()
    outdated_fields = origin.derived_defaults.keys() - user_fields
    recipe_defaults = {field: origin.recipe_values[field] for field in outdated_fields}
    # An assignment over a derived default stays a setting, even if it equals the recipe's value.
    overridden_fields = (*origin.overridden_fields, *sorted(origin.derived_defaults.keys() & user_fields))
    config = with_origin(
        config, origin._replace(derived_defaults=derived_defaults, overridden_fields=overridden_fields)
    )
    config.update_from_flattened_dict(paths | recipe_defaults | derived_defaults)
    validate_config(config)
    return config


def validate_config(config: ConfigDict) -> None:
    """Raises UserError for a config that cannot work, before any data is prepared."""
    validate_fields(flatten_config(config))
    if not config.train.learning_rate:
        raise UserError("train.learning_rate must be above 0.")
    if config.train.optimizer != DEFAULT_OPTIMIZER:
        optimizers.validate_optimizer(config.train)
    if config.train.init_partial and not config.train.init_from:
        raise UserError("train.init_partial needs a model to load from. Set train.init_from.")
    if config.train.ema_decay == 1:
        raise UserError("train.ema_decay must be below 1, such as 0.999.")
    if not config.train.click_fraction:
        raise UserError(
            "train.click_fraction must be above 0. To train without clicks, set model.clicks=false."
        )
    if config.data.source and config.data.name.startswith("synthetic"):
        raise UserError(
            "data.source is set, but the dataset is synthetic. Name its layout, as in --config=mcan:folder."
        )
    if not config.data.source and config.data.name in sources.DIRECTORY_DATASETS:
        raise UserError("Set --config.data.source=DIRECTORY to the directory that has images/ and masks/.")
    if config.data.folds == 1 or config.data.fold > max(config.data.folds, 1):
        raise UserError("Cross-validation needs data.folds of 2 or more, and data.fold from 1 to data.folds.")
    losses.get_loss(config.train.loss)
    for reference in split_list_field(config.augment.extra):
        if not user_code.is_reference(reference) or not callable(user_code.load_reference(reference)):
            raise UserError(f"augment.extra must name functions as module:function, but has '{reference}'.")
    model = build_model(config)
    if hasattr(type(model), "check_size"):
        model.check_size(config.data.image_size, config.data.image_size)
    if any(config.model.get(field) for field in BLOCK_FIELDS):
        get_variable_shapes(model, image_size=config.data.image_size)  # Checks each block's output.


def get_run_name(config: ConfigDict, *, excluded_section: str | None = None) -> str:
    """Returns the default run name, which is stable across releases. `excluded_section` does not count."""
    origin = get_origin(config)
    changes = {
        field: value
        for field, value in sorted(get_user_settings(config).items())
        if value != origin.recipe_values.get(field)
        and field not in OPERATIONAL_FIELDS
        and field.split(".")[0] != excluded_section
    }
    labels = [f"{field.rpartition('.')[2]}={Path(str(value)).name}" for field, value in changes.items()]
    name = re.sub(r"[^\w.=-]", "_", "-".join([origin.recipe, config.data.name, *labels]), flags=re.ASCII)
    name = name[:MAX_RUN_NAME_LENGTH]
    # The labels are abbreviated, so only the hash makes the name unique.
    return f"{name}-{compute_short_hash(changes)}" if changes else name


def compute_short_hash(value: object) -> str:
    """Returns six hex digits of the SHA-256 of `repr(value)`, to make a default directory name unique."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]


def _is_model_path(source: str) -> bool:
    return source not in BUNDLED_MODELS and "://" not in source  # A URL, such as hf://OWNER/NAME.


def _derive_defaults(config: ConfigDict) -> dict[str, Any]:
    """Returns the defaults that depend on the user's settings, for the fields that the user has not set."""
    user_settings, recipe = get_user_settings(config), get_origin(config).recipe_values
    defaults: dict[str, Any] = {}
    is_from_scratch_recipe = not recipe["train.init_from"] and not recipe["train.teacher"]
    # After partial loading, the new weights need the recipe's full schedule.
    if config.train.init_from and not config.train.init_partial and is_from_scratch_recipe:
        # The recipe's learning rate would destroy trained weights, and its length would overfit them.
        defaults |= {
            "train.epochs": min(recipe["train.epochs"], MAX_FINE_TUNING_EPOCHS),
            "train.learning_rate": FINE_TUNING_LEARNING_RATE_RATIO * recipe["train.learning_rate"],
            "train.cosine_epochs": 0,
            "train.levels": False,  # Fine-tuning should learn these masks' own contour level.
            "train.keep": "best",
        }
    optimizer = config.train.optimizer
    if optimizer != recipe["train.optimizer"] and not optimizers.has_weight_decay_parameter(optimizer):
        defaults["train.weight_decay"] = 0.0  # As an L2 penalty, the recipe's would be far too large.
    if "predict.review_below" in user_settings:
        defaults["train.review_share"] = 0.0
    return {field: value for field, value in defaults.items() if field not in user_settings}


def _parse_specification(specification: str) -> tuple[Path, str]:
    """Returns the config file and the dataset name. A path may contain colons, so the last one separates."""
    prefix, _, suffix = specification.rpartition(":")
    for name, dataset_name in ((specification, ""), (prefix, suffix)):
        for path in (Path(name).expanduser(), BUILT_IN_CONFIG_DIRECTORY / f"{name}.py"):
            if path.suffix == ".py" and path.is_file():
                return path, dataset_name
    names = ", ".join(sorted(path.stem for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.py")))
    raise UserError(f"There is no config '{specification}'. Name a .py file, or one of: {names}.")
