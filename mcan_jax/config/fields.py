"""Every config field, with its default, range and help. The files in configs/ set a recipe on the defaults."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from lesion_io.dictionaries import flatten_dict, unflatten_dict
from mcan_jax import user_code
from mcan_jax.config.schema import Field, declare_choice, declare_fraction
from mcan_jax.data.sources import DATASETS
from mcan_jax.models import registry

DEFAULT_OPTIMIZER = "optax:adamw"
OPTAX_FUNCTION_PATTERN = re.compile(r"optax(\.contrib)?:[a-z]\w*")  # A dependency's code needs no trust.
BLOCK_FIELDS = ("skip_block", "stage_block")  # Of the `model` section.

DATA_FIELDS = {
    "name": Field("", "The dataset, set after the colon of --config=RECIPE:DATASET.", choices=tuple(DATASETS)),
    "source": Field("", "The directory that contains the dataset's files."),
    "also": Field("", "Additional sources, such as ham10000:/data/ham,folder:/data/ours."),
    "images": Field("", "The image path pattern of a custom layout, such as scans/{id}.jpg."),
    "masks": Field("", "The mask path pattern of a custom layout."),
    "lesion_value": Field("", "The pixel value, color or label of the lesion, if the masks are ambiguous."),
    "prediction_value": Field("", "As data.lesion_value, for the masks of --predictions."),
    "mask_orientation": declare_choice(
        "",
        "displayed",
        "stored",
        help="Under an EXIF orientation: whether the masks match the displayed or the stored pixels.",
    ),
    "unannotated": declare_choice(
        "skip",
        "empty",
        help="Whether an image with no COCO or YOLO annotation is skipped or lesion-free.",
    ),
    "image_size": Field(256, "The height and width of the model's input.", minimum=1),
    "folds": Field(0, "The number of cross-validation folds. 0 disables cross-validation."),
    "fold": Field(1, "The fold that is the test split, counted from 1.", minimum=1),
    "groups": Field("", "A CSV file with each image's patient or lesion. A group stays in one split."),
    "group_duplicates": Field(True, "Whether generated splits and folds keep near-duplicates together."),
    "duplicate_search": declare_choice(
        "thorough", "upright", help="upright misses flipped, rotated and cropped near-duplicates."
    ),
}

PREPROCESS_FIELDS = {
    "balance": declare_choice("none", "min_max", "grey_world", help="Color constancy, before augmentation."),
    "standardise": declare_choice("none", "imagenet", "image_mean", help="Normalization, after augmentation."),
}

AUGMENT_FIELDS = {
    "flip_probability": declare_fraction(0.0, "Probability of a flip, for each axis."),
    "warp_probability": declare_fraction(0.0, "Probability of a random rotation, zoom, stretch and shift."),
    "max_degrees": Field(0.0, "The warp's maximum rotation."),
    "max_zoom": Field(1.0, "The warp's maximum zoom factor, in or out.", minimum=1),
    "max_stretch": Field(1.0, "The warp's maximum factor on the aspect ratio.", minimum=1),
    "max_shift": Field(0.0, "The warp's maximum shift, as a fraction of the image size."),
    "far_probability": declare_fraction(0.0, "Probability of a zoom-out by up to 2.4, with a random shift."),
    "close_up_probability": declare_fraction(
        0.0,
        "Probability of a zoom-in on the lesion, as prompts cause.",
        is_recorded_at_default=False,
    ),
    "empty_probability": declare_fraction(0.0, "Probability of a crop of skin without a lesion."),
    "second_probability": declare_fraction(0.0, "Probability of a copy-paste of the lesion as a second one."),
    "interpolation": declare_choice("bilinear", "nearest", help="The warp's interpolation."),
    "border": declare_choice("reflect", "zero", "skin", help="The padding. skin is the mean skin color."),
    "colour_probability": declare_fraction(0.0, "Probability of color jitter."),
    "max_brightness": Field(0.0, "The color jitter's maximum offset, on pixels in [0, 1]."),
    "max_contrast": Field(0.0, "The color jitter multiplies pixels by 1 ± this value."),
    "max_tint": Field(0.0, "As max_contrast, with a separate factor for each channel."),
    "max_saturation": Field(0.0, "As max_contrast, for each pixel's difference from gray."),
    "hsv_probability": declare_fraction(0.0, "Probability of a shift of hue, saturation and value."),
    "max_hue_shift": Field(0.0, "The maximum hue shift, on OpenCV's scale, where 180 is 360 degrees."),
    "max_saturation_shift": Field(0.0, "The maximum saturation shift, on OpenCV's scale of 0 to 255."),
    "max_value_shift": Field(0.0, "The maximum value shift, on OpenCV's scale of 0 to 255."),
    "recolor_probability": declare_fraction(
        0.0,
        "Probability of recoloring the lesion blue-gray, gray, red, pink or pale.",
        is_recorded_at_default=False,
    ),
    "darken_probability": declare_fraction(0.0, "Probability of simulating darker skin."),
    "shade_probability": declare_fraction(0.0, "Probability of uneven illumination."),
    "blur_probability": declare_fraction(0.0, "Probability of a Gaussian blur."),
    "frame_probability": declare_fraction(0.0, "Probability of a dermatoscope's black vignette."),
    "frame_least_radius": Field(1.0, "The vignette's minimum radius: 1 touches the edges, 1.4 the corners."),
    "bars_probability": declare_fraction(0.0, "Probability of a letterbox or a uniform margin."),
    "extra": Field("", "Custom augmentations, as comma-separated module:function references."),
}

# Validation, evaluation and prediction all use these.
PREDICT_FIELDS = {
    "flips": Field(False, "Whether to average the logits of four flips (test-time augmentation)."),
    "level": Field(0.0, "The contour level: tighter above 0, wider below.", minimum=-5, maximum=5),
    "threshold": declare_fraction(0.5, "The minimum probability of a lesion pixel."),
    "one_lesion": Field(False, "Whether to keep only the largest component, and fill its holes."),
    "review_below": declare_fraction(
        0.5, "The confidence threshold under which a mask is flagged. Training sets it.", is_operational=True
    ),
}

TRAIN_FIELDS = {
    "init_from": Field("", "The initial model: a bundled model, a run directory, a file or hf://OWNER/NAME."),
    "init_partial": Field(
        False,
        "Whether train.init_from may be another model, of which the weights that match are loaded.",
        is_recorded_at_default=False,
    ),
    "teacher": Field("", "The model to distill, named as in train.init_from."),
    "teacher_share": declare_fraction(0.5, "The teacher's weight in the targets. Ground truth has the rest."),
    "levels": Field(False, "Whether the loss is conditioned on each training mask's contour level."),
    "source_weights": Field(
        "",
        "How often an epoch samples each image of data.source and of each of data.also, as in 1,2.5.",
        is_recorded_at_default=False,
    ),
    "click_fraction": declare_fraction(
        0.5,
        "The fraction of each batch that gets simulated clicks, if model.clicks is true.",
        is_recorded_at_default=False,
    ),
    "ema_decay": declare_fraction(
        0.0,
        "The decay of the weights' moving average, which is validated and exported. 0 disables it.",
        is_recorded_at_default=False,
    ),
    "loss": Field("bce_dice", "A built-in loss, or module:function. LCAUnet's default is bce_dice_edges."),
    "epochs": Field(1, "The number of epochs.", minimum=1),
    "early_stopping_patience": Field(
        0,
        "Training stops after this many epochs without a better val_iou. 0 disables early stopping.",
        is_operational=True,
        is_recorded_at_default=False,
    ),
    "batch_size": Field(8, "The number of images per optimizer update.", minimum=1),
    "micro_batch_size": Field(
        0,
        "The maximum images per device and gradient accumulation step. 0 is automatic.",
        is_operational=True,
    ),
    "ghost_batch_size": Field(0, "The maximum images that share batch statistics. 0 is one micro-batch."),
    "optimizer": Field(
        DEFAULT_OPTIMIZER,
        "A module:function that takes learning_rate and returns an Optax optimizer, such as optax:lion.",
        is_recorded_at_default=False,
    ),
    "learning_rate": Field(1e-3, "The peak learning rate."),
    "rate_factors": Field({}, "A learning-rate multiplier for each top-level module that it names."),
    "weight_decay": Field(0.0, "The optimizer's weight_decay, or an L2 penalty if it has no such parameter."),
    "clip_norm": Field(0.0, "The maximum global norm of the gradient. 0 disables clipping."),
    "warmup_share": declare_fraction(0.0, "The fraction of all steps that is linear warm-up."),
    "schedule": declare_choice("cosine", "plateau", help="The learning-rate schedule."),
    "cosine_epochs": Field(0, "The half-period of a repeating cosine. 0 decays once, over the run."),
    "cosine_floor": declare_fraction(0.0, "The minimum learning rate, as a ratio of the peak."),
    "plateau_patience": Field(10, "The rate halves when val_loss has not improved for more epochs than this."),
    "keep": declare_choice("best", "last", help="The run's model: the best val_iou's, or the last epoch's."),
    "review_share": declare_fraction(
        0.1, "The fraction of correct masks to flag. 0 keeps predict.review_below.", is_operational=True
    ),
    "checkpoint_minutes": Field(10.0, "The checkpoint interval within an epoch.", is_operational=True),
}

FIELDS: dict[str, Field] = flatten_dict(
    {
        "seed": Field(42, "Seeds the initial weights, the data order and the augmentations."),
        "pretrained": Field(
            {},
            "The checkpoint of each encoder: a file, a hub name, or empty for none. pretrained.encoder also "
            "takes imagenet, the default checkpoint of model.encoder.",
        ),
        "data": DATA_FIELDS,
        "preprocess": PREPROCESS_FIELDS,
        "augment": AUGMENT_FIELDS,
        "predict": PREDICT_FIELDS,
        "train": TRAIN_FIELDS,
    },
    separator=".",
)
OPERATIONAL_FIELDS = tuple(name for name, field in FIELDS.items() if field.is_operational)

# The model's class declares the defaults and the help of `model`. These constraints apply to every class.
MODEL_FIELDS = {
    "model.dtype": declare_choice("auto", "float32", "bfloat16", help="The compute dtype."),
    "model.dynamic_kernels": Field(1, "The number of kernels of a dynamic convolution.", minimum=1),
    "model.edge_width": Field(1, "The edge encoder's base width.", minimum=1),
    "model.width": Field(1, "The base width.", minimum=1),
}


def base_config(model: str, data: str) -> ConfigDict:
    """Returns a config with every field at its default, for a config file to set its recipe on.

    Args:
        model: A built-in model, such as "mcan", or a Flax module as "module:Class".
        data: A dataset's name, such as "isic2017" or "folder".
    """
    config = create_default_sections(model)
    config.model = create_model_section(model)
    config.data.name = data
    return config


def create_model_section(model: str) -> ConfigDict:
    """Returns `config.model`, from the fields of the model's class. This imports the class."""
    return ConfigDict({"name": model, **registry.get_model_defaults(model)})


def get_flat_model_defaults(model: str) -> dict[str, Any]:
    """Returns `create_model_section(model)`, keyed by dotted name as in `flatten_config`."""
    return flatten_config(ConfigDict({"model": create_model_section(model)}))


def create_default_sections(model: str) -> ConfigDict:
    """Returns the defaults of every section but `model`, without importing the model's class."""
    config = ConfigDict(unflatten_dict({name: field.default for name, field in FIELDS.items()}, separator="."))
    if model == "lcaunet":
        config.train.loss = "bce_dice_edges"
    return config


def validate_fields(values: Mapping[str, Any]) -> None:
    """Raises UserError for the first of `values`, keyed by dotted name, that its field does not allow."""
    for name, value in values.items():
        undeclared = Field(None, "", minimum=-math.inf if name.startswith("model.") else 0)
        (FIELDS.get(name) or MODEL_FIELDS.get(name, undeclared)).validate(name, value)


def format_field_help() -> str:
    """Returns the text of `mcan --list-fields`."""
    lines = [field.format_help(name) for name, field in FIELDS.items()]
    models = ", ".join(registry.MODELS)
    return "\n".join([*lines, f"model.name  ({models}, or module:Class)\n    Its fields are model.FIELD."])


def get_recorded_fields(config: ConfigDict, section: str) -> dict[str, Any]:
    """Returns the fields of one section that a model's training record lists."""
    return {
        name: value
        for name, value in config[section].to_dict().items()
        if not (field := FIELDS.get(f"{section}.{name}"))
        or field.is_recorded_at_default
        or value != field.default
    }


def flatten_config(config: ConfigDict) -> dict[str, Any]:
    """Returns the values by dotted name. Lists, which JSON makes of tuples, become tuples."""
    values = flatten_dict(config.to_dict(), separator=".")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def split_list_field(text: str) -> list[str]:
    """Returns the items of a comma-separated field."""
    return [item.strip() for item in text.split(",") if item.strip()]


def get_model_references(config: ConfigDict) -> list[str]:
    """Returns the user's model class and blocks, each as `module:Class`. Prediction imports only these."""
    values = (config.model.get(field) for field in ("name", *BLOCK_FIELDS))
    return [value for value in values if isinstance(value, str) and user_code.is_reference(value)]


def get_forward_references(config: ConfigDict) -> list[str]:
    """Returns the user's model, blocks, loss and augmentations, each as `module:name`."""
    values = flatten_config(config)
    names = [values.get("train.loss", ""), *split_list_field(values.get("augment.extra", ""))]
    return [*get_model_references(config), *filter(user_code.is_reference, names)]


def get_code_references(config: ConfigDict) -> list[str]:
    """Returns all of the user's code that training with `config` imports."""
    optimizer = flatten_config(config).get("train.optimizer", DEFAULT_OPTIMIZER)
    is_user_code = user_code.is_reference(optimizer) and not OPTAX_FUNCTION_PATTERN.fullmatch(optimizer)
    return get_forward_references(config) + ([optimizer] if is_user_code else [])
