"""Converts the weights of the PyTorch reference models to Flax parameters."""

import numpy as np
import torch
from flax import traverse_util
from torch import Tensor, nn

from mcan_jax.models.encoders.weight_conversion import apply_rename_rules
from mcan_jax.models.interface import Params

SIX_LEVEL_RULES = {
    **{rf"^(\w+)_norms\.{index}": rf"\1_{index + 1}_norm" for index in range(5)},
    **{rf"^(encoder|decoder|bridge)\.{index}": rf"\1_{index + 1}" for index in range(6)},
}
LIGHTWEIGHT_RULES = {
    **SIX_LEVEL_RULES,
    **{rf"^level_heads\.{index}": f"level_{index + 1}_head" for index in range(5)},
    r"dilated\.(\d)": r"dilated_\1",
    r"group_norms\.(\d)": r"norm_\1",
    r"channel_conv\.weight": "channel_kernel",
    r"(keys|values)\.weight": r"\1",
}
MCAN_RULES = {
    r"block\.squeeze_excite": "squeeze_excite",
    r"block\.(row|column)_norm": r"spatial.\1_norm",
    r"block\.channel_norm": "channel.norm",
    r"block\.(query|key|value)\.weight": r"channel.\1",
    r"block\.spatial_convs\.\d\.bias": "spatial.bias",
    **{rf"block\.spatial_convs\.{index}\.weight": f"spatial.kernel_{2 * index + 3}" for index in range(4)},
    **SIX_LEVEL_RULES,
}
MODULE_LIST_RULES = {r"\.(\d+)": r"_\1"}
RENAME_RULES = {
    "MCAN": MCAN_RULES,
    **dict.fromkeys(("SCSONet", "MALUNet", "EGEUNet"), LIGHTWEIGHT_RULES),
    "LCAUnet": MODULE_LIST_RULES,
    "MobileUNet": MODULE_LIST_RULES | {r"\.(conv|norm)\.": "."},
}
FLAX_LEAF_NAMES = {"weight": ("kernel", "kernels", "scale"), "bias": ("bias", "biases")}


def to_flax_params(model: nn.Module, template: Params, *, gradients: bool = False) -> Params:
    """Returns the weights of `model`, or their `gradients`, with the structure and shapes of `template`."""
    shapes = {path: leaf.shape for path, leaf in traverse_util.flatten_dict(template, sep=".").items()}
    arrays_by_path: dict[str, list[np.ndarray]] = {}
    for name, parameter in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        tensor = parameter.detach()
        if gradients:
            tensor = torch.zeros_like(tensor) if parameter.grad is None else parameter.grad
        prefix, _, torch_leaf = apply_rename_rules(name, RENAME_RULES[type(model).__name__]).rpartition(".")
        leaf_names = FLAX_LEAF_NAMES.get(torch_leaf, (torch_leaf,))
        if torch_leaf == "weight" and isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            leaf_names = ("scale",) if isinstance(layer, nn.BatchNorm2d) else ("kernel", "kernels")
        (path,) = (f"{prefix}.{leaf}" for leaf in leaf_names if f"{prefix}.{leaf}" in shapes)
        arrays_by_path.setdefault(path, []).append(_to_flax_layout(tensor, layer).numpy())
    assert arrays_by_path.keys() == shapes.keys()
    flat_params = {path: np.concatenate(arrays_by_path[path]).reshape(shape) for path, shape in shapes.items()}
    return traverse_util.unflatten_dict(flat_params, sep=".")


def _to_flax_layout(tensor: Tensor, layer: nn.Module) -> Tensor:
    if tensor.ndim == 5:  # The kernels of a dynamic convolution.
        return tensor.permute(0, 3, 4, 2, 1)
    if isinstance(layer, nn.LayerNorm):
        return tensor.movedim(0, -1)
    if isinstance(layer, nn.ConvTranspose2d):
        return tensor.permute(2, 3, 0, 1)
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear) and tensor.ndim > 1:
        return tensor.permute(*range(2, tensor.ndim), 1, 0)
    return tensor
