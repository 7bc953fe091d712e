"""A run's initial variables: random, with pretrained encoders, or from the model of `train.init_from`."""

import logging

from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax.config.building import build_model
from mcan_jax.config.fields import flatten_config, get_flat_model_defaults
from mcan_jax.config.loading import BUILT_IN_CONFIG_DIRECTORY
from mcan_jax.config.origin import get_user_settings
from mcan_jax.data.click_encoding import accepts_clicks
from mcan_jax.models.encoders import pretrained
from mcan_jax.models.interface import Variables, get_variable_shapes, init_variables
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.training.partial_loading import load_matching_variables

# These may differ from the initial model's: the variables that both have keep their shapes and meaning.
UNCHECKED_FIELDS = ("model.dtype", "model.drop_rate", "model.clicks")
PARTIAL_HINT = "To load only the weights that match, add --config.train.init_partial=true."
log = logging.getLogger(__name__)


def create_initial_variables(config: ConfigDict, initial_model: TrainedModel | None) -> Variables:
    model, image_size = build_model(config), config.data.image_size
    if initial_model is None or config.train.init_partial:
        variables = init_variables(model, seed=config.seed, image_size=image_size)
        encoder_name = config.model.get("encoder", "")
        variables = pretrained.load_encoders(variables, config.pretrained, encoder_name=encoder_name)
        if initial_model:
            # A few arrays of another architecture would match by chance, and corrupt the pretrained weights.
            is_other_encoder = initial_model.config.model.get("encoder", encoder_name) != encoder_name
            skipped_modules = ["encoder"] if is_other_encoder else []
            variables = load_matching_variables(variables, initial_model.variables, skipped_modules)
    else:
        log.info("The weights start from %s.", config.train.init_from)
        variables = initial_model.variables
        if adds_click_layers(config, initial_model):
            new_variables = init_variables(model, seed=config.seed, image_size=image_size)
            variables = _overwrite_variables(new_variables, variables)
        elif accepts_clicks(initial_model.config.model) and not accepts_clicks(config.model):
            variables = _overwrite_variables(get_variable_shapes(model, image_size=image_size), variables)
    modules = variables.get("params", {})
    if not modules:
        raise UserError(f"{config.model.name} has no parameters, so there is nothing to train.")
    if unknown := set(config.train.rate_factors) - set(modules):
        raise UserError(
            f"train.rate_factors names {', '.join(unknown)}, but the modules are: {', '.join(modules)}."
        )
    return variables


def adds_click_layers(config: ConfigDict, initial_model: TrainedModel) -> bool:
    """Returns whether the run's model takes clicks, and `initial_model` was trained without them."""
    return accepts_clicks(config.model) and not accepts_clicks(initial_model.config.model)


def check_initial_model(config: ConfigDict, initial_model: TrainedModel) -> None:
    """Raises UserError, with the flags that fix it, if `initial_model`'s weights do not fit `config`."""
    name, is_partial = initial_model.config.model.name, config.train.init_partial
    if name != config.model.name and not is_partial:
        has_config_file = (BUILT_IN_CONFIG_DIRECTORY / f"{name}.py").is_file()
        flag = f"--config={name}" if has_config_file else f"--config.model.name={name}"
        raise UserError(f"train.init_from holds {name}, not {config.model.name}. Use {flag}. {PARTIAL_HINT}")
    sections = ["preprocess"] if is_partial else ["model", "preprocess"]
    if name == "lcaunet" and not is_partial:  # It has per-pixel weights. The other models take any image size.
        sections.append("data")
    values = flatten_config(config)
    initial_values = flatten_config(initial_model.config)
    if not is_partial:  # A file from an earlier release lacks the newer fields.
        initial_values = get_flat_model_defaults(name) | initial_values
    flags = [
        f"--config.{field}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for field, value in initial_values.items()
        if field.split(".")[0] in sections and field not in UNCHECKED_FIELDS and value != values.get(field)
    ]
    if flags:
        hint = "" if any(flag.startswith("--config.preprocess.") for flag in flags) else f"\n{PARTIAL_HINT}"
        raise UserError(f"The weights of train.init_from need other settings. Add {' '.join(flags)}{hint}")


def inherit_settings(config: ConfigDict, initial_config: ConfigDict) -> None:
    """Copies the initial model's calibration and its click support to `config`, unless the user set them.

    With another level or threshold, epoch 0 would score too low. Without simulated clicks, fine-tuning would
    degrade the click layers.
    """
    if config.train.init_partial:  # The run's model is another one.
        return
    user_settings = get_user_settings(config)
    for field in ("level", "threshold"):
        if f"predict.{field}" not in user_settings:
            config.predict[field] = initial_config.predict[field]
    if (
        accepts_clicks(initial_config.model)
        and "clicks" in config.model
        and "model.clicks" not in user_settings
    ):
        config.model.clicks = True


def _overwrite_variables(target: Variables, source: Variables) -> Variables:
    """Returns a tree with the keys of `target`, and the leaves of `source` wherever it has them."""
    if not isinstance(target, dict):
        return source
    return {
        name: _overwrite_variables(each, source[name]) if name in source else each
        for name, each in target.items()
    }
