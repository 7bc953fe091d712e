"""Image perturbations for the robustness benchmark. They use no code of the training augmentation.

Each takes an image, its mask and a random generator, and returns the perturbed image and mask.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage

ImageAndMask = tuple[Image.Image, Image.Image]
# It returns None if it cannot be applied to the image.
Perturbation = Callable[[Image.Image, Image.Image, Generator], ImageAndMask | None]


def _pad_pair(image: Image.Image, mask: Image.Image, fractions: tuple[float, ...], color: str) -> ImageAndMask:
    """Pads the left, top, right and bottom by `fractions` of the image size."""
    border = tuple(round(fraction * size) for fraction, size in zip(fractions, 2 * image.size, strict=True))
    return ImageOps.expand(image, border, color), ImageOps.expand(mask, border, 0)


def add_white_border(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    return _pad_pair(image, mask, (0.1,) * 4, "white")


def add_white_bars(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    return _pad_pair(image, mask, (0.2, 0, 0.2, 0), "white")


def add_gray_margin(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    return _pad_pair(image, mask, tuple(rng.uniform(0.02, 0.25, 4)), "#808080")


def add_letterbox(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Pads with black bars to a 9:16 portrait, as in a phone screenshot."""
    fraction = (image.width * 16 / 9 / image.height - 1) / 2
    return _pad_pair(image, mask, (0, fraction, 0, fraction), "black")


def add_vignette(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Blacks out everything outside a circular field of view, as in a dermatoscope."""
    field_of_view, radius = Image.new("L", image.size), 0.55 * image.height
    ImageDraw.Draw(field_of_view).circle((image.width / 2, image.height / 2), radius, 255)
    feathered = field_of_view.filter(ImageFilter.GaussianBlur(2)).convert("RGB")
    return ImageChops.multiply(image, feathered), ImageChops.multiply(mask, field_of_view)


def add_vignette_and_letterbox(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    return add_letterbox(*add_vignette(image, mask, rng), rng)


def downscale_off_center(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Pastes a half-size copy near a corner, on a background that fades to the median skin color."""
    left, top = (round(rng.choice([0.05, 0.45]) * size) for size in image.size)
    small_image, new_mask = image.reduce(2), Image.new("L", image.size)
    bottom, right = image.height - top - small_image.height, image.width - left - small_image.width
    is_background = np.asarray(mask) == 0
    skin_color = np.median(np.asarray(image)[is_background], axis=0) if is_background.any() else 128
    offsets = np.pad(
        np.asarray(small_image) - skin_color, ((top, bottom), (left, right), (0, 0)), "linear_ramp"
    )
    new_image = Image.fromarray((offsets + skin_color).astype(np.uint8)).filter(ImageFilter.GaussianBlur(6))
    new_image.paste(small_image, (left, top))
    new_mask.paste(mask.reduce(2), (left, top))
    return new_image, new_mask


def simulate_darker_skin(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Multiplies by a brown filter, which is weak evidence about real darker skin."""
    return ImageChops.multiply(image, Image.new("RGB", image.size, (150, 110, 85))), mask


def blur_image(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    return image.filter(ImageFilter.GaussianBlur(image.width / 128)), mask


def reduce_contrast(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Reduces both contrast and saturation to 60%."""
    return ImageEnhance.Color(ImageEnhance.Contrast(image).enhance(0.6)).enhance(0.6), mask


def draw_hair(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    canvas = image.resize((2 * image.width, 2 * image.height))  # Supersampled, for antialiasing.
    for _ in range(25):
        (x, y), radius = rng.uniform(-0.5, 1.5, 2) * canvas.size, rng.uniform(0.4, 1) * canvas.width
        start_angle, box = rng.uniform(0, 360), (x - radius, y - radius, x + radius, y + radius)
        ImageDraw.Draw(canvas).arc(box, start_angle, start_angle + 120, "#302018", 2)
    return canvas.reduce(2), mask


def apply_lesion_colormap(
    image: Image.Image, mask: Image.Image, rng: Generator, *, black: str, white: str
) -> ImageAndMask:
    """Maps the luminance inside the feathered `mask` to a gradient from the color `black` to `white`."""
    recolored = ImageOps.colorize(ImageOps.grayscale(image), black, white)
    return Image.composite(recolored, image, mask.filter(ImageFilter.GaussianBlur(image.width / 128))), mask


def add_second_lesion(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Appends a mirrored copy on the right, in which the lesion is scaled to 70%."""

    def append_copy(original: Image.Image, pad_mode: str) -> Image.Image:
        values = np.asarray(original)
        padding = [(round(0.215 * size),) * 2 for size in values.shape[:2]] + [(0, 0)] * (values.ndim - 2)
        zoomed_out = Image.fromarray(np.pad(values, padding, mode=pad_mode)).resize(image.size)
        canvas = Image.new(original.mode, (2 * image.width, image.height))
        canvas.paste(original)
        canvas.paste(ImageOps.mirror(zoomed_out), (image.width, 0))
        return canvas

    return append_copy(image, "edge"), append_copy(mask, "constant")


def crop_lesion_free_skin(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask | None:
    """Crops the largest square without lesion pixels, unless it is under a quarter of the image width."""
    is_clear = np.pad(ndimage.distance_transform_edt(np.asarray(mask) == 0) > 0.03 * image.width, 1)
    clearance = ndimage.distance_transform_cdt(is_clear)[1:-1, 1:-1]
    (row, column), radius = divmod(int(clearance.argmax()), image.width), int(clearance.max()) - 1
    if radius < image.width / 8:
        return None
    patch = image.crop((column - radius, row - radius, column + radius, row + radius))
    return patch.resize(image.size), Image.new("L", image.size)


def draw_random_shapes(image: Image.Image, mask: Image.Image, rng: Generator) -> ImageAndMask:
    """Replaces the image with shapes and text on a solid background."""

    def sample_color() -> tuple[int, ...]:
        return tuple(rng.integers(0, 256, 3).tolist())

    canvas = Image.new("RGB", image.size, sample_color())
    draw = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(1, 15)):
        (left, right), (top, bottom) = (sorted(rng.uniform(0, size, 2)) for size in image.size)
        (draw.ellipse if rng.random() < 0.5 else draw.rectangle)((left, top, right, bottom), sample_color())
        draw.text((left, bottom), "Not a lesion", sample_color())
    return canvas, Image.new("L", image.size)


# These change the capture conditions, and keep the lesion.
CAPTURE_PERTURBATIONS: dict[str, Perturbation] = {
    "A white border of 10 %": add_white_border,
    "White bars": add_white_bars,
    "An uneven gray margin": add_gray_margin,
    "A screenshot, between black bars": add_letterbox,
    "A dermatoscope's ring": add_vignette,
    "A screenshot of a ring": add_vignette_and_letterbox,
    "Half as large, and off-center": downscale_off_center,
    "Darker skin, simulated": simulate_darker_skin,
    "Blurred": blur_image,
    "Washed out": reduce_contrast,
    "Drawn hair": draw_hair,
}
# The color change follows the ground-truth contour, so these test detection more than border accuracy.
LESION_COLOR_PERTURBATIONS: dict[str, Perturbation] = {
    "Grey lesion, simulated": functools.partial(apply_lesion_colormap, black="#000000", white="#ffffff"),
    "Blue-black lesion, simulated": functools.partial(apply_lesion_colormap, black="#04050c", white="#5c6c98"),
    "Red lesion, simulated": functools.partial(apply_lesion_colormap, black="#70000c", white="#ff8890"),
}
CONTENT_PERTURBATIONS: dict[str, Perturbation] = {
    "Two lesions": add_second_lesion,
    "Plain skin": crop_lesion_free_skin,
    "Not skin": draw_random_shapes,
}
