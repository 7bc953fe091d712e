"""Initializes a model's encoders from the checkpoints that `config.pretrained` names."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from flax import traverse_util

from lesion_io.errors import UserError
from mcan_jax.models.encoders import mobilenet, pidinet, registry, swin
from mcan_jax.models.interface import Params

DEFAULT_SOURCE = "imagenet"  # The value of `pretrained.encoder` that selects the default of `model.encoder`.
log = logging.getLogger(__name__)


class PretrainedEncoder(NamedTuple):
    module_name: str  # The top-level submodule that the checkpoint initializes.
    load_weights: Callable[[str, Params], Params]  # (source, template) -> weights
    is_frozen: bool


# The fields of `config.pretrained` whose architecture is fixed. That of `pretrained.encoder` is not.
FIXED_ENCODERS = {
    "swin": PretrainedEncoder("swin", swin.load_weights, is_frozen=False),
    "pidinet": PretrainedEncoder("edge_trunk", pidinet.load_weights, is_frozen=True),
    "mobilenet": PretrainedEncoder("encoder", mobilenet.load_weights, is_frozen=False),
}


def get_frozen_modules(sources: Mapping[str, str]) -> list[str]:
    """Returns the names of the submodules that are frozen when initialized from `sources`."""
    encoders = (encoder for name, encoder in FIXED_ENCODERS.items() if sources.get(name))
    return [encoder.module_name for encoder in encoders if encoder.is_frozen]


def load_encoders(
    variables: Mapping[str, Params], sources: Mapping[str, str], *, encoder_name: str = ""
) -> dict[str, Params]:
    """Replaces the variables of each encoder that has a source, and logs how each encoder is initialized.

    Args:
        variables: A model's Flax variables: "params", and "batch_stats" if it uses batch norm.
        sources: For "encoder" and the keys of `FIXED_ENCODERS`, a path or a Hugging Face hub name, or "" for
            random weights. For "encoder", "imagenet" selects the default checkpoint of `encoder_name`.
        encoder_name: The name that the model passes to `create_encoder`.

    Returns:
        Variables with the same structure.

    Example:
        >>> variables = EncoderUNet(encoder="resnet18").init(jax.random.key(0), images, train=False)
        >>> variables = load_encoders(variables, {"encoder": "imagenet"}, encoder_name="resnet18")
    """
    if encoder_name:
        sources = {"encoder": "", **sources}  # So that the log reports random weights in other recipes too.
    if sources.get("encoder") == DEFAULT_SOURCE:
        sources = {**sources, "encoder": registry.get_encoder_spec(encoder_name).hub_name}
    load_weights = functools.partial(_load_encoder_weights, encoder_name)
    encoders = FIXED_ENCODERS | {
        "encoder": PretrainedEncoder(registry.MODULE_NAME, load_weights, is_frozen=False)
    }
    loaded = {name: dict(collection) for name, collection in variables.items()}
    for name, source in sources.items():
        encoder = encoders[name]
        module_name = encoder.module_name
        if module_name not in loaded["params"]:
            if source:
                raise UserError(
                    f"pretrained.{name} is set, but this model has no {module_name} module. Leave it empty."
                )
        elif source:
            _replace_module_variables(loaded, encoder, source)
            status = "frozen" if encoder.is_frozen else "trainable"
            log.info("Initialized %s from %s (%s).", module_name, source, status)
        else:
            log.info("Initialized %s with random weights, because pretrained.%s is empty.", module_name, name)
    return loaded


def _load_encoder_weights(encoder_name: str, source: str, template: Params) -> Params:
    return registry.get_encoder_spec(encoder_name).load_weights(source, template, field="pretrained.encoder")


def _replace_module_variables(variables: dict[str, Params], encoder: PretrainedEncoder, source: str) -> None:
    # A checkpoint holds parameters and batch statistics together, so the template merges the collections.
    collections = [collection for collection in variables.values() if encoder.module_name in collection]
    flat_collections = [traverse_util.flatten_dict(each[encoder.module_name]) for each in collections]
    template = {path: array for arrays in flat_collections for path, array in arrays.items()}
    weights = traverse_util.flatten_dict(encoder.load_weights(source, traverse_util.unflatten_dict(template)))
    for collection, paths in zip(collections, flat_collections, strict=True):
        collection[encoder.module_name] = traverse_util.unflatten_dict({path: weights[path] for path in paths})
