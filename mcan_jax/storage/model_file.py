"""A trained model, and its safetensors file with the weights, the settings and the training record."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from ml_collections import ConfigDict

from lesion_io.dictionaries import flatten_dict, unflatten_dict
from lesion_io.errors import UserError
from lesion_io.filesystem import write_atomic
from mcan_jax.config.fields import get_model_references
from mcan_jax.config.overrides import Overrides, apply_overrides
from mcan_jax.storage.migrations.runs import (
    MODEL_FILE_FORMAT,
    check_format_version,
    migrate_model_file,
    omit_added_defaults,
)

if TYPE_CHECKING:
    from mcan_jax.models.interface import Variables

METADATA_KEY = "mcan_jax"
CLICK_LAYER_PREFIX = "params/prompt/"  # In every built-in model.


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """Everything that prediction and evaluation need.

    Attributes:
        config: The sections `model`, `preprocess` and `predict`, and `data.image_size`.
        variables: The Flax variable collections.
        training: The dataset, recipe and leak record of each run that produced it, oldest first.
        code: The digest of each of a user's model classes and blocks at training time, keyed by its reference.
        graphs: The ONNX graphs in its model file, which `onnx.graph_cache` encodes and decodes.
    """

    config: ConfigDict
    variables: Variables
    training: list[dict[str, Any]]
    code: dict[str, str]
    graphs: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def from_config(
        cls,
        config: ConfigDict,
        variables: Variables,
        training: list[dict[str, Any]] | None = None,
        code: dict[str, str] | None = None,
    ) -> Self:
        """Copies only the fields of `config` that inference needs, none of which has a path."""
        sections = {name: config[name].to_dict() for name in ("model", "preprocess", "predict")}
        sections["model"] = omit_added_defaults(sections["model"])
        sections["data"] = {"image_size": config.data.image_size}
        references = get_model_references(config)
        model_code = {name: digest for name, digest in (code or {}).items() if name in references}
        return cls(ConfigDict(sections).lock(), variables, training or [], model_code)

    def with_overrides(self, overrides: Overrides) -> Self:
        """Returns the same weights with other `predict` fields."""
        if other_fields := [field for field in overrides if not field.startswith("predict.")]:
            raise UserError(f"A trained model takes only predict fields, not {other_fields[0]}.")
        return dataclasses.replace(self, config=apply_overrides(self.config, overrides))

    def to_float32(self) -> Self:
        """Returns the same model with a compute dtype of float32."""
        config = ConfigDict(self.config.to_dict())
        if "dtype" in config.model:
            config.model.dtype = "float32"
        return self.from_config(config, self.variables, self.training, self.code)

    def get_tensors(self) -> dict[str, np.ndarray]:
        """Returns the variables as C-contiguous arrays, sorted by their slash-separated paths."""
        leaves = flatten_dict(self.variables, separator="/")
        return {path: np.asarray(leaves[path], order="C") for path in sorted(leaves)}

    def get_graph_weights(self, *, with_clicks: bool) -> dict[str, np.ndarray]:
        """Returns the tensors that the ONNX graph of a built-in model declares."""
        tensors = self.get_tensors().items()
        return {path: each for path, each in tensors if with_clicks or not path.startswith(CLICK_LAYER_PREFIX)}

    def compute_checksum(self) -> str:
        return _compute_checksum(self.get_metadata(), self.get_tensors())

    def get_metadata(self) -> dict[str, Any]:
        return {
            "format_version": MODEL_FILE_FORMAT,
            "config": self.config.to_dict(),
            "training": self.training,
            "code": self.code,
        }


def write_model_file(model: TrainedModel, path: Path, *, half: bool = False) -> None:
    """With `half`, kernels are stored as float16. Biases and batch statistics stay float32, for their range."""
    metadata, tensors = model.get_metadata(), model.get_tensors()
    if model.graphs:
        metadata["graphs"] = model.graphs
    if half:
        tensors |= {name: each.astype(np.float16) for name, each in tensors.items() if _can_store_as_half(each)}
    metadata["sha256"] = _compute_checksum(metadata, tensors)
    write_atomic(path, safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(metadata)}))


def read_model_file(path: Path) -> TrainedModel:
    """Reads and migrates a model file. It runs no code from the file, and imports none that it references."""
    message = f"{path} is corrupt, or is not an mcan-jax model. Name a .safetensors file from --mode=export."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()[METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        check_format_version(path, metadata["format_version"], newest=MODEL_FILE_FORMAT)
        if metadata.pop("sha256") != _compute_checksum(metadata, tensors):
            raise UserError(message)
        tensors |= {name: each.astype(np.float32) for name, each in tensors.items() if each.dtype == np.float16}
        metadata, variables = migrate_model_file(metadata, unflatten_dict(tensors, separator="/"))
    except UserError:
        raise
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise UserError(message) from None
    config = ConfigDict(metadata["config"])
    model = TrainedModel.from_config(config, variables, metadata["training"], metadata["code"])
    return dataclasses.replace(model, graphs=metadata.get("graphs", {}))


def _can_store_as_half(tensor: np.ndarray) -> bool:
    return tensor.dtype == np.float32 and tensor.ndim > 1 and np.abs(tensor).max() < np.finfo(np.float16).max


def _compute_checksum(metadata: dict[str, Any], tensors: dict[str, np.ndarray]) -> str:
    checksum = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(f"{name} {tensors[name].shape} {tensors[name].dtype}".encode())
        checksum.update(tensors[name].tobytes())
    return checksum.hexdigest()
