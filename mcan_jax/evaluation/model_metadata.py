"""The `model` section of metrics.json: size, cost, training data and recipe hash."""

import json
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from mcan_jax.config.building import build_model
from mcan_jax.config.fields import OPERATIONAL_FIELDS, flatten_config
from mcan_jax.config.loading import compute_short_hash
from mcan_jax.evaluation.plans import NamedModel
from mcan_jax.models import macs
from mcan_jax.models.interface import count_parameters
from mcan_jax.storage.model_file import TrainedModel

RECIPE_KEYS = ("pretrained", "augment", "train", "distilled", "code")  # Of a training record.


def collect_model_metadata(models: Sequence[NamedModel]) -> dict[str, Any]:
    """Returns the metadata of one model, the totals of an ensemble with its `members`, or {} for no model."""
    if len(models) < 2:
        return _collect_member_metadata(models[0].trained) if models else {}
    members = [{"run": model.name} | _collect_member_metadata(model.trained) for model in models]
    mac_counts = [member["macs"] for member in members]
    return {
        "network": " + ".join(member["network"] for member in members),
        "parameters": sum(member["parameters"] for member in members),
        "macs": sum(mac_counts) if all(mac_counts) else None,
        "trained_on": list(dict.fromkeys(title for member in members for title in member["trained_on"])),
        "data_digests": sorted(digest for member in members for digest in member["data_digests"]),
        "recipe": compute_short_hash(sorted(member["recipe"] for member in members)),
        "members": members,
    }


def compute_recipe_hash(trained: TrainedModel) -> str:
    """Returns a hash that is equal for all seeds and folds of one method."""
    recipes = [{key: record.get(key) for key in RECIPE_KEYS} for record in trained.training]
    flat_configs = [flatten_config(ConfigDict(config)) for config in (trained.config.to_dict(), *recipes)]
    hashed_fields = [
        {field: value for field, value in fields.items() if field not in OPERATIONAL_FIELDS}
        for fields in flat_configs
    ]
    return compute_short_hash(json.dumps(hashed_fields, sort_keys=True))


def _collect_member_metadata(trained: TrainedModel) -> dict[str, Any]:
    module, last_record = build_model(trained.config), trained.training[-1]
    dtype = getattr(module, "dtype", None) or "float32"
    return {
        "network": type(module).__name__,
        "parameters": count_parameters(trained.variables["params"]),
        "macs": macs.count(module, trained.variables, image_size=trained.config.data.image_size),
        "epoch": last_record["epoch"],
        "keep": last_record["train"].get("keep", "best"),
        "dtype": getattr(dtype, "__name__", str(dtype)),
        "trained_on": [record["data"]["title"] for record in trained.training],
        "data_digests": [record["data"]["digest"] for record in trained.training],
        "recipe": compute_recipe_hash(trained),
        **trained.config.predict,
    }
