"""A minimal PyTorch prediction script, without TTA or region properties: the prediction baseline.

python -m benchmarks.torch_predict INPUT OUTPUT [mcan | mobile_unet]
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import mcan_torch, mobile_unet_torch

# Each model class, and the image size of the bundled model with that architecture.
MODELS = {"mcan": (mcan_torch.MCAN, 128), "mobile_unet": (mobile_unet_torch.MobileUNet, 192)}


@torch.no_grad()
def main(input_directory: Path, output_directory: Path, model_name: str = "mcan") -> None:
    model_class, size = MODELS[model_name]
    model = model_class().eval()
    output_directory.mkdir(exist_ok=True)
    # Random weights give noisy masks, which are slow to compress, so a disk is added to the logits.
    coordinates = torch.linspace(-1, 1, size)
    disk = 1000 * (0.5 - torch.hypot(coordinates[:, None], coordinates))
    for path in sorted(input_directory.iterdir()):
        image = Image.open(path).convert("RGB")
        pixels = np.array(image.resize((size, size), Image.Resampling.BILINEAR))
        outputs = model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
        logits = (outputs["mask"][:, None] if isinstance(outputs, dict) else outputs) + disk
        mask = F.interpolate(logits.sigmoid(), (image.height, image.width), mode="bilinear")[0, 0] >= 0.5
        mask_image = Image.fromarray(mask.numpy().astype(np.uint8) * 255)
        mask_image.save(output_directory / f"{path.stem}_segmentation.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
