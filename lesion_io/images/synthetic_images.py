"""Generates synthetic dermoscopy-like images with their masks."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

VERSION = "1"  # Increment it with any change to the output, so that prepared datasets are regenerated.
HEIGHT, WIDTH = 240, 320
SKIN_TONES = np.array([(238, 214, 208), (226, 184, 168), (206, 160, 128), (168, 120, 88), (122, 84, 62)])
# The RGB transmittance of each pigment: brown, near-black, red and slate.
PIGMENTS = np.array([(0.58, 0.40, 0.30), (0.30, 0.23, 0.22), (0.80, 0.46, 0.46), (0.42, 0.43, 0.52)])
# Pixel coordinates relative to the center, in units of the image height.
Y, X = ((np.mgrid[:HEIGHT, :WIDTH] - np.array([HEIGHT, WIDTH])[:, None, None] / 2) / HEIGHT).astype(np.float32)


def generate_sample(rng: Generator) -> tuple[Image.Image, Image.Image]:
    """Returns an RGB image and its 1-bit mask."""
    level_set = _generate_level_set(rng)
    pixels = _generate_skin(rng) * _generate_transmittance(rng, level_set)
    if rng.random() < 0.4:
        pixels *= 1 - rng.uniform(0.5, 0.9) * _generate_hair(rng)[..., None]
    pixels *= _generate_illumination(rng)[..., None]
    pixels += 2 * rng.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Image.fromarray(level_set > 0)


def _generate_noise(rng: Generator, *, grid_height: int) -> np.ndarray:
    """Returns smooth noise of about unit variance, upsampled from a grid with `grid_height` rows."""
    grid = rng.standard_normal((grid_height, grid_height * WIDTH // HEIGHT), np.float32)
    return np.asarray(Image.fromarray(grid).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))


def _generate_skin(rng: Generator) -> np.ndarray:
    tone_index = (len(SKIN_TONES) - 1) * rng.random() ** 1.5
    tone = np.array([np.interp(tone_index, range(len(SKIN_TONES)), channel) for channel in SKIN_TONES.T])
    redness = _generate_noise(rng, grid_height=6)[..., None] * (0.01, 0.025, 0.025)
    texture = 0.015 * _generate_noise(rng, grid_height=90)[..., None]
    return tone * rng.uniform(0.95, 1.05, 3) * (1 + redness + texture)


def _generate_level_set(rng: Generator) -> np.ndarray:
    """Returns a function that is about 1 at the lesion's center, 0 on its contour and negative outside."""
    radius, elongation, rotation = rng.uniform(0.1, 0.36), rng.uniform(1, 1.5), rng.uniform(0, np.pi)
    x, y = X - rng.uniform(-0.16, 0.16), Y - rng.uniform(-0.1, 0.1)
    major = (x * np.cos(rotation) + y * np.sin(rotation)) / elongation
    minor = y * np.cos(rotation) - x * np.sin(rotation)
    angle, roughness = np.arctan2(minor, major), rng.uniform(0.05, 0.25)
    harmonics = sum(
        rng.normal(0, roughness / order) * np.cos(order * angle + rng.uniform(0, 7)) for order in (2, 3, 4, 5)
    )
    noise = _generate_noise(rng, grid_height=14) + 0.5 * _generate_noise(rng, grid_height=40)
    return 1 + harmonics + 0.25 * roughness * noise - np.hypot(major, minor) / radius


def _generate_transmittance(rng: Generator, level_set: np.ndarray) -> np.ndarray:
    """Returns the RGB transmittance of the lesion and of a few freckles."""
    is_faint = rng.random() < 0.25
    strength = rng.uniform(0.25, 0.45) if is_faint else rng.uniform(0.6, 1.3)
    coverage = 0.5 + 0.5 * np.tanh(level_set / rng.uniform(0.03, 0.16))
    pigment_network = np.exp(-4 * _generate_noise(rng, grid_height=70) ** 2)
    noise = _generate_noise(rng, grid_height=12)
    density = coverage * (0.55 + 0.6 * level_set.clip(0) + 0.14 * noise + 0.2 * pigment_network)
    freckles = (_generate_noise(rng, grid_height=30) - 2.2).clip(0)
    blend_weight = (0.25 + 0.3 * _generate_noise(rng, grid_height=7)).clip(0, 1)[..., None]
    first, second = np.log(PIGMENTS[rng.choice(len(PIGMENTS), 2, p=(0.6, 0.2, 0.12, 0.08))])
    return np.exp((strength * density + freckles)[..., None] * (first + blend_weight * (second - first)))


def _generate_hair(rng: Generator) -> np.ndarray:
    """Returns the coverage of each pixel by random Bézier curves, antialiased by 2× supersampling."""
    canvas = Image.new("L", (2 * WIDTH, 2 * HEIGHT))
    t = np.linspace(0, 1, 40)[:, None]
    for _ in range(rng.integers(2, 16)):
        start, control, end = rng.uniform(-0.2, 1.2, (3, 2)) * canvas.size
        curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        ImageDraw.Draw(canvas).line(curve.ravel().tolist(), fill=255, width=int(rng.integers(1, 4)))
    return np.asarray(canvas.reduce(2)) / 255


def _generate_illumination(rng: Generator) -> np.ndarray:
    """Returns a radial falloff, in 30% of samples with the black vignette of a dermatoscope."""
    distance = np.hypot(X, Y)
    illumination = 1 - rng.uniform(0, 0.35) * distance**2 + rng.uniform(-0.08, 0.08) * X
    if rng.random() < 0.3:
        illumination *= 0.52 - 0.48 * np.tanh((distance - rng.uniform(0.64, 0.78)) / 0.025)
    return illumination
