"""The PyTorch baselines. Each function returns a workload that mirrors one in `jax_candidates`."""

import contextlib
import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import (
    encoder_unet_torch,
    inputs,
    lcaunet_torch,
    lightweight_torch,
    mcan_torch,
    mobile_unet_torch,
    torch_losses,
    unet_torch,
)
from benchmarks.harness import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS_AND_LOSSES = {
    "mobile_unet": (mobile_unet_torch.MobileUNet, torch_losses.compute_mobile_unet_loss),
    "encoder_unet": (encoder_unet_torch.EncoderUNet, torch_losses.compute_mobile_unet_loss),
    "mcan": (mcan_torch.MCAN, torch_losses.compute_mcan_loss),
    "scsonet": (lightweight_torch.SCSONet, torch_losses.compute_mcan_loss),
    "malunet": (lightweight_torch.MALUNet, torch_losses.compute_mcan_loss),
    "ege_unet": (lightweight_torch.EGEUNet, torch_losses.compute_ege_unet_loss),
    "unet": (unet_torch.UNet, torch_losses.compute_mcan_loss),
    "lcaunet": (lcaunet_torch.LCAUnet, torch_losses.compute_lcaunet_loss),
}


def make_train_step(
    model_name: str, shape: tuple[int, int], batch_size: int, model_fields: dict[str, Any], mode: str
) -> Workload:
    """Returns a training step from floats on the device, without loading, augmentation or clipping."""
    model, images, masks = _prepare_model_and_batch(model_name, shape, batch_size, mode, **model_fields)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=mode != "eager")
    _, loss_fn = MODELS_AND_LOSSES[model_name]

    def compute_loss() -> torch.Tensor:
        with _get_autocast_context(mode):
            return loss_fn(model(images), masks)

    compute_loss = _compile_for_mode(compute_loss, mode)

    def run_step() -> float:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def make_forward_pass(model_name: str, shape: tuple[int, int], mode: str) -> Workload:
    model, images, _ = _prepare_model_and_batch(model_name, shape, 1, mode)
    compute_logits = _compile_for_mode(functools.partial(_compute_logits, model.eval(), mode=mode), mode)
    return torch.no_grad()(lambda: compute_logits(images).cpu())


def make_evaluation(model_name: str, source: Path, image_size: int) -> Workload:
    """Returns an evaluation of the IoU at native size, from resized images and encoded masks in memory."""
    model = MODELS_AND_LOSSES[model_name][0]().to(DEVICE).eval()
    size, image_paths = (image_size, image_size), sorted(source.glob("train/images/*"))
    pixels = np.stack([Image.open(path).resize(size, Image.Resampling.BILINEAR) for path in image_paths])
    encoded_masks = [path.read_bytes() for path in sorted(source.glob("train/masks/*"))]

    def compute_iou(logits: torch.Tensor, encoded_mask: bytes) -> float:
        target = torch.from_numpy(np.asarray(Image.open(io.BytesIO(encoded_mask))) > 0).to(DEVICE)
        predicted = F.interpolate(logits.sigmoid()[None], target.shape, mode="bilinear")[0, 0] >= 0.5
        return float((predicted & target).sum() / (predicted | target).sum())

    @torch.no_grad()
    def evaluate() -> list[float]:
        batches = (_to_nchw_floats(pixels[start : start + 8]) for start in range(0, len(pixels), 8))
        all_logits = (logits for batch in batches for logits in _compute_logits(model, batch))
        return list(map(compute_iou, all_logits, encoded_masks, strict=True))

    return evaluate


def _to_nchw_floats(pixels: np.ndarray) -> torch.Tensor:
    return (torch.from_numpy(pixels).to(DEVICE) / 255).permute(0, 3, 1, 2).contiguous()


def _prepare_model_and_batch(
    model_name: str, shape: tuple[int, int], batch_size: int, mode: str, **model_fields: Any
) -> tuple[Any, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = mode != "eager"
    torch.backends.cuda.matmul.allow_tf32 = True  # JAX's default.
    is_channels_last = mode == "tuned" or (mode == "compiled" and DEVICE == "cuda")
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    model = MODELS_AND_LOSSES[model_name][0](**model_fields).to(DEVICE)
    for parameter in model.parameters():
        if parameter.ndim == 4:  # `Module.to(memory_format=)` rejects the 5-D kernels of dynamic convolutions.
            parameter.data = parameter.data.contiguous(memory_format=memory_format)
    pixels, masks = inputs.make_random_batch(shape, batch_size)
    images = _to_nchw_floats(pixels).contiguous(memory_format=memory_format)
    return model, images, torch.from_numpy(masks).float()[:, None].to(DEVICE)


def _compute_logits(model: torch.nn.Module, images: torch.Tensor, mode: str = "eager") -> torch.Tensor:
    with _get_autocast_context(mode):
        outputs = model(images)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def _get_autocast_context(mode: str) -> Any:
    if DEVICE == "cuda" and mode != "eager":
        return torch.autocast(DEVICE, torch.bfloat16)
    return contextlib.nullcontext()


def _compile_for_mode(function: Any, mode: str) -> Any:
    if mode != "compiled":
        return function
    # "reduce-overhead" replays CUDA graphs.
    return torch.compile(function, mode="reduce-overhead" if DEVICE == "cuda" else "default")
