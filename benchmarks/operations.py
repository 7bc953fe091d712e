"""Counts the parameters of the PyTorch reference models, and their multiply-accumulates (MACs) per image."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import lcaunet_torch, mcan_torch, mobile_unet_torch

REFERENCE_MODELS = {  # Each model class, and the image size at which docs/networks.md lists it.
    "MCAN": (mcan_torch.MCAN, 256),
    "LCAUnet": (lcaunet_torch.LCAUnet, 224),
    "MobileUNet": (mobile_unet_torch.MobileUNet, 192),
}


def count_macs(model: torch.nn.Module, image_size: int) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, 3, image_size, image_size))
    return counter.get_total_flops() // 2


def main() -> None:
    for name, (model_class, size) in REFERENCE_MODELS.items():
        model = model_class()
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        print(f"{name}, {size}×{size}: {parameter_count:,} parameters, {count_macs(model, size):,} MACs")


if __name__ == "__main__":
    main()
