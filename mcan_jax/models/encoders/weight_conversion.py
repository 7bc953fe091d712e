"""Reads PyTorch checkpoints and converts their tensors to Flax variables."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from lesion_io.errors import UserError
from mcan_jax.models.interface import Params

MAX_REPORTED_MISMATCHES = 6
CHECKPOINT_FILE_NAME = "model.safetensors"


def convert_weights(
    tensors: Mapping[str, np.ndarray],
    template: Params,
    *,
    get_tensor_names: Callable[[str], Sequence[str]],
    ignore_pattern: str,
    source: str,
) -> Params:
    """Converts `tensors` to float32 weights with the structure and shapes of `template`.

    Args:
        tensors: The checkpoint's tensors by name, in PyTorch's layout.
        template: A tree of arrays, or of their shapes.
        get_tensor_names: Maps a dotted Flax path to the names of the tensors that are concatenated for it.
        ignore_pattern: A regular expression for the names of tensors that may be unused.
        source: The checkpoint's name, for the error message.

    Raises:
        UserError: If a tensor is missing, is unused or has the wrong shape.
    """
    weights, mismatches = {}, []
    unused_names = {name for name in tensors if not re.search(ignore_pattern, name)}
    for path, leaf in traverse_util.flatten_dict(template, sep=".").items():
        names = get_tensor_names(path)
        unused_names -= set(names)
        expected_shape = (*leaf.shape[:-1], leaf.shape[-1] // len(names))
        arrays = {name: _to_flax_layout(tensors[name], path) for name in names if name in tensors}
        mismatches += [f"{name} is missing" for name in names if name not in arrays]
        mismatches += [
            f"{name} has shape {array.shape}, expected {expected_shape}"
            for name, array in arrays.items()
            if array.shape != expected_shape
        ]
        if not mismatches:
            weights[path] = np.concatenate(list(arrays.values()), -1).astype(np.float32)
    mismatches += [f"{name} is unused" for name in sorted(unused_names)]
    if mismatches:
        reported, omitted = mismatches[:MAX_REPORTED_MISMATCHES], mismatches[MAX_REPORTED_MISMATCHES:]
        if omitted:
            reported.append(f"and {len(omitted)} more")
        raise UserError(
            f"{source} does not match this model: {'; '.join(reported)}. "
            "Specify a matching checkpoint, or '' for random weights."
        )
    return traverse_util.unflatten_dict(weights, sep=".")


def apply_rename_rules(name: str, rules: Mapping[str, str]) -> str:
    """Applies each regular expression substitution in `rules` to `name`, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _to_flax_layout(tensor: np.ndarray, path: str) -> np.ndarray:
    """Transposes a kernel from [out, in, *spatial] to [*spatial, in, out]. Other tensors are unchanged."""
    if path.endswith("kernel") and tensor.ndim >= 2:
        return tensor.transpose(*range(2, tensor.ndim), 1, 0)
    return tensor


def read_tensors(source: str, *, field: str, hub_name: str, revision: str) -> dict[str, np.ndarray]:
    """Returns the tensors of a safetensors checkpoint by name, downloading it if necessary.

    Args:
        source: A file, a directory that contains model.safetensors, or a Hugging Face hub name.
        field: The config field that holds `source`, for error messages.
        hub_name: The field's default hub name.
        revision: The commit that `hub_name` is pinned to, so that a later upload cannot change a run.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        path /= CHECKPOINT_FILE_NAME
    elif not path.exists():
        if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
            raise UserError(
                f"{field} is '{source}', which is neither a file nor a hub name such as {hub_name}."
            )
        path = _download_checkpoint(source, revision if source == hub_name else None, field)
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"{path} is missing, corrupt or not a safetensors file ({error}). Download it again."
        ) from error


def _download_checkpoint(hub_name: str, revision: str | None, field: str) -> Path:
    import huggingface_hub  # Slow to import, and only needed when a run is created.

    try:
        return Path(huggingface_hub.hf_hub_download(hub_name, CHECKPOINT_FILE_NAME, revision=revision))
    except Exception as error:  # huggingface_hub does not wrap the exceptions of its HTTP client.
        raise UserError(
            f"Cannot download {hub_name} from the Hugging Face hub ({type(error).__name__}). Check the name "
            f"and the connection, or set {field} to a local copy of its {CHECKPOINT_FILE_NAME}, or to '' for "
            "random weights."
        ) from error
