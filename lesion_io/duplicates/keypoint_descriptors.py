"""Keypoint descriptors that survive cropping, rotation, flips and reframing.

A keypoint is a dark or bright blob: a scale-space maximum of the Hessian determinant. It has a position, a
scale, an orientation and a 64-bit binary code of the surrounding texture. Two images are near-duplicates if
several codes match, and one similarity transform explains the matches.

Model files store the result of `compute_descriptors`, so it must never change.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

KEYPOINT_COUNT = 24
# `scale` is at least 1, so an image with fewer keypoints is padded with zeros.
KEYPOINT_DTYPE = np.dtype([("x", "u1"), ("y", "u1"), ("scale", "u1"), ("angle", "u1"), ("code", "<u8")])
DESCRIPTOR_BYTES = KEYPOINT_COUNT * KEYPOINT_DTYPE.itemsize

IMAGE_SIZE = 96
MIN_SIGMA, LEVELS_PER_OCTAVE, LEVEL_COUNT = 1.1, 3, 7  # Sigma is in pixels.
SIGMAS = MIN_SIGMA * 2 ** (np.arange(LEVEL_COUNT, dtype=np.float32) / LEVELS_PER_OCTAVE)
MIN_RESPONSE = 0.01
SCALE_STEPS_PER_LEVEL = 32

# Points are complex numbers, x + iy. These are in a keypoint's local frame, in which its scale is 1.
ORIENTATION_POINTS = 3 * np.exp(2j * np.pi * np.arange(8) / 8)
HALF_DISK = np.sqrt(np.linspace(2**2, 8**2, 32)) * np.exp(1j * np.pi * (np.arange(1, 33) * 0.618034 % 1))
CODE_POINTS = np.concatenate([HALF_DISK, HALF_DISK.conj()])  # So a flip swaps the halves of a code.


class Keypoints(NamedTuple):
    """Each field is [images, KEYPOINT_COUNT]. Coordinates range from 0 to 1 on both axes."""

    positions: np.ndarray
    frames: np.ndarray  # The modulus is the scale, and the argument is the orientation.
    codes: np.ndarray
    is_valid: np.ndarray

    @classmethod
    def from_bytes(cls, descriptors: np.ndarray) -> Self:
        """Unpacks uint8 [images, DESCRIPTOR_BYTES]."""
        fields = np.ascontiguousarray(descriptors).view(KEYPOINT_DTYPE)
        positions = (fields["x"] + 1j * fields["y"]) / 255
        scales = _compute_sigmas(fields["scale"] / SCALE_STEPS_PER_LEVEL) / IMAGE_SIZE
        frames = scales * np.exp(2j * np.pi * fields["angle"] / 256)
        is_valid = fields["scale"] > 0
        return cls(positions.astype(np.complex64), frames.astype(np.complex64), fields["code"].copy(), is_valid)

    def flip_vertically(self) -> Keypoints:
        """Returns the keypoints of the vertically flipped images."""
        return Keypoints(
            self.positions.conj() + 1j, self.frames.conj(), rotate_bits(self.codes, 32), self.is_valid
        )

    def select_images(self, indices: np.ndarray) -> Keypoints:
        return Keypoints(*(field[indices] for field in self))


def compute_descriptors(pixels: np.ndarray) -> np.ndarray:
    """Describes a resized image, uint8 [size, size, 3], as uint8 [DESCRIPTOR_BYTES]."""
    gray = Image.fromarray(pixels).convert("L").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    blurred = _blur_columns(_blur_columns(np.asarray(gray, np.float32).T[None]).mT)
    interior = blurred[:, 1:-1, 1:-1]
    dxx = blurred[:, 1:-1, 2:] + blurred[:, 1:-1, :-2] - 2 * interior
    dyy = blurred[:, 2:, 1:-1] + blurred[:, :-2, 1:-1] - 2 * interior
    dy = blurred[:, 2:] - blurred[:, :-2]
    dxy = (dy[:, :, 2:] - dy[:, :, :-2]) / 4
    levels, positions = _find_strongest_peaks((dxx * dyy - dxy * dxy) * SIGMAS[:, None, None] ** 4)

    scales = _compute_sigmas(levels)
    # The orientation points to the intensity centroid, so it rotates with the image.
    intensities = _sample_scale_space(
        interior, levels, positions[:, None] + scales[:, None] * ORIENTATION_POINTS
    )
    angles = np.angle((intensities * ORIENTATION_POINTS).sum(1))
    frames = scales * np.exp(1j * angles)
    texture = _sample_scale_space(dxx + dyy, levels, positions[:, None] + frames[:, None] * CODE_POINTS)

    fields = np.zeros(KEYPOINT_COUNT, KEYPOINT_DTYPE)
    valid = fields[: len(levels)]
    valid["x"], valid["y"] = np.rint((np.array([positions.real, positions.imag]) + 1.5) * 255 / IMAGE_SIZE)
    valid["scale"] = np.rint(levels * SCALE_STEPS_PER_LEVEL)
    valid["angle"] = np.rint(angles / (2 * np.pi) * 256) % 256
    medians = np.sort(texture, axis=1)[:, len(HALF_DISK), None]
    valid["code"] = np.packbits(texture >= medians).view("<u8")
    return fields.view(np.uint8)


def rotate_bits(codes: np.ndarray, shift: int) -> np.ndarray:
    """Rotates uint64 `codes` left by `shift` bits."""
    return codes << shift | codes >> (64 - shift)


def _compute_sigmas(levels: np.ndarray) -> np.ndarray:
    return MIN_SIGMA * 2 ** (levels / LEVELS_PER_OCTAVE)


def _blur_columns(images: np.ndarray) -> np.ndarray:
    """Blurs [1 or LEVEL_COUNT, IMAGE_SIZE, IMAGE_SIZE] vertically, with one sigma per level."""
    # BLAS runs matmuls this small on one thread. On a busy machine, several threads would wait for each other.
    row_blocks = _build_blur_matrices().reshape(LEVEL_COUNT, 4, IMAGE_SIZE // 4, IMAGE_SIZE)
    return (row_blocks @ images[:, None]).reshape(LEVEL_COUNT, IMAGE_SIZE, IMAGE_SIZE)


@functools.cache
def _build_blur_matrices() -> np.ndarray:
    """Returns [LEVEL_COUNT, IMAGE_SIZE, IMAGE_SIZE]. At this size a matmul is faster than a Gaussian filter."""
    from scipy import ndimage  # Slow to import.

    identity = np.eye(IMAGE_SIZE, dtype=np.float32)
    return np.array([ndimage.gaussian_filter1d(identity, sigma, axis=0, mode="nearest") for sigma in SIGMAS])


def _find_strongest_peaks(response: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the subpixel levels and positions of up to KEYPOINT_COUNT maxima of [levels, height, width]."""
    local_max = _compute_maximum(response[2:], response[:-2], response[1:-1])
    local_max = _compute_maximum(local_max[:, 2:], local_max[:, :-2], local_max[:, 1:-1])
    local_max = _compute_maximum(local_max[:, :, 2:], local_max[:, :, :-2], local_max[:, :, 1:-1])
    is_peak = (response[1:-1, 1:-1, 1:-1] == local_max) & (local_max > MIN_RESPONSE)
    peaks = np.array(np.unravel_index(np.flatnonzero(is_peak), is_peak.shape)) + 1

    # Central peaks survive a crop, and avoid the padded corners of a rotation and a dermatoscope's vignette.
    radii = np.hypot(*(peaks[1:] + 1.5 - IMAGE_SIZE / 2)) / (IMAGE_SIZE / 2)
    scores = response[*peaks] * np.maximum(1 - radii**2, 0) ** 5 / SIGMAS[peaks[0]]
    peaks = peaks[:, np.argsort(-scores, kind="stable")[: min(KEYPOINT_COUNT, np.count_nonzero(scores))]]

    # On each axis, take the vertex of the parabola through the peak and its two neighbors.
    steps = np.eye(3, dtype=int)[:, :, None]
    before, after = response[*(peaks[:, None] - steps)], response[*(peaks[:, None] + steps)]
    center = response[*peaks]
    levels, y, x = peaks + (after - before) / (2 * ((center - before) + (center - after)) + 1e-9)
    return levels, x + 1j * y


def _sample_scale_space(volume: np.ndarray, levels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolates `volume`, [levels, height, width], at `points`, [keypoints, points], on their `levels`."""
    from scipy import ndimage

    coordinates = np.broadcast_arrays(levels[:, None], points.imag, points.real)
    return ndimage.map_coordinates(volume, coordinates, order=1, mode="nearest")


def _compute_maximum(*arrays: np.ndarray) -> np.ndarray:
    """Returns the elementwise maximum. Nested calls of `np.maximum` take mypy minutes to check."""
    return functools.reduce(np.maximum, arrays)
