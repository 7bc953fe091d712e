"""Applies overrides, given as Python values or as command-line strings, to a config."""

import difflib
import logging
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.config.fields import create_model_section, flatten_config, validate_fields
from mcan_jax.config.origin import get_origin, with_origin

Overrides = Mapping[str, Any]  # Keyed by dotted name, such as "train.epochs".
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
MODELS_WITH_PRETRAINED_ENCODERS = ("encoder_unet", "lcaunet", "mobile_unet")
TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    tuple: "comma-separated values of the current values' type",
}

log = logging.getLogger(__name__)


def apply_overrides(config: ConfigDict, overrides: Overrides) -> ConfigDict:
    """Returns a copy of `config` with `overrides` parsed, validated and set."""
    origin = get_origin(config)
    config = with_origin(config, origin._replace(overridden_fields=(*origin.overridden_fields, *overrides)))
    texts = {field: _format_value(value) for field, value in overrides.items()}
    if "data.name" in texts:  # A config file derives other fields from it.
        raise UserError("data.name cannot be overridden. Choose it with the config, as in --config=mcan:ph2.")
    if texts.get("model.name", config.model.name) != config.model.name:
        _replace_model(config, texts["model.name"])
    current_values = flatten_config(config)
    values = {field: _parse_override(field, text, current_values) for field, text in texts.items()}
    validate_fields(values)
    config.update_from_flattened_dict(values)
    return config


def filter_predict_overrides(overrides: Overrides) -> dict[str, Any]:
    """Returns the overrides of `predict` fields, which are the ones that a trained model accepts."""
    return {field: value for field, value in overrides.items() if field.startswith("predict.")}


def _replace_model(config: ConfigDict, name: str) -> None:
    """Sets another model, and clears the fields that name submodules of the recipe's own.

    `pretrained.encoder` and its rate factor are kept if the new model has a field `encoder` too.
    """
    model_section = create_model_section(name)
    kept_modules = {"encoder"}.intersection(config.pretrained, model_section)
    if name in MODELS_WITH_PRETRAINED_ENCODERS and not kept_modules:
        log.warning("In another recipe, %s has no pretrained weights. For those, use --config=%s.", name, name)
    elif "encoder" in config.pretrained and not kept_modules:
        log.warning("%s has no field `encoder`, so it gets no pretrained weights.", name)
    with config.unlocked():
        config.model = model_section
        config.pretrained, config.train.rate_factors = (
            ConfigDict({module: value for module, value in section.items() if module in kept_modules})
            for section in (config.pretrained, config.train.rate_factors)
        )


def _format_value(value: Any) -> str:
    """Returns a Python value as it would be typed on the command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        if not hasattr(value, "__qualname__"):
            raise UserError("Pass a class or a function, and not an instance. Set its fields as model.FIELD.")
        return user_code.get_reference(value)
    return "" if value is None else str(value)


def _parse_override(field: str, text: str, current_values: Mapping[str, Any]) -> Any:
    if field not in current_values:
        matches = difflib.get_close_matches(field, current_values, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else f"The fields are: {', '.join(current_values)}."
        raise UserError(f"The config has no field {field}. {hint}")
    try:
        return _parse_as_type_of(current_values[field], text)
    except KeyError, ValueError:
        expected = TYPE_DESCRIPTIONS[type(current_values[field])]
        raise UserError(f"{field} must be {expected}, not '{text}'.") from None


def _parse_as_type_of(example: Any, text: str) -> Any:
    if isinstance(example, tuple):
        items = text.strip("()[]").split(",")
        return tuple(_parse_as_type_of(example[0] if example else 0, item) for item in items)
    if isinstance(example, bool):
        return BOOLEANS[text.strip().lower()]
    return type(example)(text)
