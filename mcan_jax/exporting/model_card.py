"""Formats a model card for the Hugging Face hub, from nothing but the records in the exported file."""

import re
from typing import Any

from mcan_jax.config.fields import get_model_references
from mcan_jax.data.click_encoding import accepts_clicks
from mcan_jax.storage.model_file import TrainedModel

MODEL_CARD_FILENAME = "README.md"
TEMPLATE = """\
---
library_name: mcan-jax
pipeline_tag: image-segmentation
tags: [skin-lesion-segmentation, medical]
---

# Skin-lesion segmentation with {model_name}

This is research software, not a medical device: it outlines a lesion, and does not diagnose.

## Use

{usage}

## Model

| Property | Value |
|---|---|
{properties}

## Training

The runs that produced it, oldest first. They include those of its initial model and of any teacher.

| Data | Splits | Epoch | Loss | Pretrained encoders | Distilled | Validation IoU |
|---|---|---|---|---|---|---|
{runs}

The validation IoU is from training, on the split that selects settings, and before any calibration or override.
It is not a test score, and the file records none. Evaluate the model on your own images before you rely on it.
"""
SAFETENSORS_USAGE = """\
With mcan-jax installed, and this repository's name in place of `OWNER/NAME`:

```python
import mcan_jax

mask = mcan_jax.load("hf://OWNER/NAME"{arguments}).predict("lesion.jpg").mask
```

Beside the weights, the file can hold perceptual hashes and keypoint descriptors of the images that the runs
used, with which evaluation detects leaks. It has no image and no file name."""
USER_CODE_NOTE = """

The model's class is not in the file. Loading imports {reference}, which runs its code."""
ONNX_USAGE = """\
The file runs in ONNX Runtime. It maps `pixels`, uint8 RGB `[batch, {size}, {size}, 3]`, to `probability` and
`confidence`. docs/export.md of mcan-jax describes its optional prompts."""


def format_model_card(trained: TrainedModel, *, filename: str) -> str:
    """Returns the card of `trained`, which is exported as `filename`."""
    config, size = trained.config, trained.config.data.image_size
    parameter_count = sum(
        each.size for path, each in trained.get_tensors().items() if path.startswith("params/")
    )
    properties = {
        "File": filename,
        "Parameters": f"{parameter_count:,}",
        "Input size": f"{size}×{size}",
        "Prompts": "Points and a box" if accepts_clicks(config.model) else "A box",
        **{f"predict.{name}": value for name, value in config.predict.items()},
    }
    return TEMPLATE.format(
        model_name=_escape_markdown(config.model.name),
        usage=ONNX_USAGE.format(size=size)
        if filename.endswith(".onnx")
        else _format_safetensors_usage(trained),
        properties="\n".join(map(_format_row, properties.items())),
        runs="\n".join(_format_row(_list_run_cells(run)) for run in trained.training),
    )


def _format_safetensors_usage(trained: TrainedModel) -> str:
    if not (references := get_model_references(trained.config)):
        return SAFETENSORS_USAGE.format(arguments="")
    note = USER_CODE_NOTE.format(reference=_escape_markdown(" and ".join(references)))
    return SAFETENSORS_USAGE.format(arguments=", trust_model_code=True") + note


def _list_run_cells(run: dict[str, Any]) -> list[object]:
    return [
        run["data"]["title"],
        ", ".join(f"{split}: {count}" for split, count in run["data"]["splits"].items()),
        run["epoch"],
        run["train"].get("loss", "Not recorded"),
        ", ".join(run.get("pretrained", ())) or "None",
        "Yes" if run.get("distilled") else "No",
        "None" if run["val_iou"] is None else f"{100 * run['val_iou']:.1f}%",
    ]


def _format_row(cells: Any) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(value: object) -> str:
    """Keeps a user's text, such as the data title, literal and on one line."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
