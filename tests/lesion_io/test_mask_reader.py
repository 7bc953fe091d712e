"""Inference of the mask encoding, for files as annotation tools and models save them."""

from pathlib import PurePath

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile, list_directory_images
from lesion_io.masks import mask_values
from lesion_io.masks.mask_reader import MaskReader
from tests.helpers import sources
from tests.helpers.sources import encode_16_bit_png, encode_image

IMAGE = sources.make_pair(0, (60, 80))[0]
MASKS = [np.zeros((60, 80), bool), *(np.asarray(sources.make_pair(seed, (60, 80))[1]) for seed in range(4))]
BLACK, WHITE, PURPLE, YELLOW = (0, 0, 0), (255, 255, 255), (68, 1, 84), (253, 231, 36)
VOC_RED, VOC_VOID = (128, 0, 0), (224, 224, 192)


def read_masks(contents, **options):
    files = [
        SourceFile(PurePath(f"masks/{index}"), "", lambda content=content: content)
        for index, content in enumerate(contents)
    ]
    reader = MaskReader(files, **options)
    return np.array([reader.read(file).to_array() for file in files])


def map_labels(labels, *values, dtype=np.uint8):
    return np.array(values, dtype)[labels.astype(int)]


def add_contour_label(mask, width=1):
    return np.where(mask, 1, 2 * ndimage.binary_dilation(mask, iterations=width))


def add_square_label(mask):
    labels = mask.astype(int)
    labels[-7:-2, -7:-2] = 2
    return labels


def add_border_label(mask):
    return np.pad(mask[1:-1, 1:-1].astype(int), 1, constant_values=2)


def blur_mask(mask, sigma=0.6):
    return ndimage.gaussian_filter(mask.astype(np.float32), sigma * 0.8)


def encode_indexed(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([channel for index in range(256) for channel in colors.get(index, BLACK)])
    return encode_image(image)


def encode_with_alpha(colors, alpha):
    return encode_image(np.dstack([np.broadcast_to(np.uint8(colors), (60, 80, 3)), alpha]))


def encode_with_varying_palette_order(mask):
    """Encodes like a PNG optimizer, which orders the palette of each file differently."""
    if mask[:, 20].any():
        return encode_indexed(~mask, {0: YELLOW, 1: PURPLE})
    return encode_indexed(mask, {0: PURPLE, 1: YELLOW})


ENCODERS = {
    "0/1": lambda mask: encode_image(map_labels(mask, 0, 1)),
    "1/2": lambda mask: encode_image(map_labels(mask, 1, 2)),
    "0/255": lambda mask: encode_image(map_labels(mask, 0, 255)),
    "1-bit": lambda mask: encode_image(mask, "BMP"),
    "16-bit": lambda mask: encode_image(map_labels(mask, 0, 65535, dtype=np.uint16)),
    "16-bit 0/1": lambda mask: encode_image(mask.astype(np.uint16)),
    "16-bit color 0/255": lambda mask: encode_16_bit_png(map_labels(mask, BLACK, WHITE)),
    "float": lambda mask: encode_image(mask.astype(np.float32), "TIFF"),
    "RGB": lambda mask: encode_image(map_labels(mask, BLACK, WHITE)),
    "opaque RGBA": lambda mask: encode_image(map_labels(mask, (*BLACK, 255), (*WHITE, 255))),
    "fully transparent RGBA": lambda mask: encode_image(map_labels(mask, (*BLACK, 0), (*WHITE, 0))),
    "white on transparent": lambda mask: encode_with_alpha(255, map_labels(mask, 0, 255)),
    "black on transparent": lambda mask: encode_with_alpha(0, map_labels(mask, 0, 255)),
    "translucent red": lambda mask: encode_with_alpha(VOC_RED, map_labels(mask, 0, 100)),
    "cutout": lambda mask: encode_with_alpha(IMAGE, map_labels(mask, 0, 255)),
    "antialiased cutout": lambda mask: encode_with_alpha(IMAGE, np.uint8(255 * blur_mask(mask))),
    "JPEG": lambda mask: encode_image(map_labels(mask, 0, 255), "JPEG", quality=60),
    "0/128 JPEG": lambda mask: encode_image(map_labels(mask, 0, 128), "JPEG"),
    "0/1 WebP": lambda mask: encode_image(map_labels(mask, 0, 1), "WEBP", lossless=True),
    "antialiased": lambda mask: encode_image(np.uint8(255 * blur_mask(mask))),
    "thin void contour": lambda mask: encode_image(map_labels(add_contour_label(mask), 0, 1, 255)),
    "thick void contour": lambda mask: encode_image(map_labels(add_contour_label(mask, 5), 0, 1, 255)),
    "RGB void contour": lambda mask: encode_image(map_labels(add_contour_label(mask), BLACK, (1, 1, 1), WHITE)),
    "VOC": lambda mask: encode_indexed(
        map_labels(add_contour_label(mask, 5), 0, 1, 255), {1: VOC_RED, 255: VOC_VOID}
    ),
    "VOC colors": lambda mask: encode_image(map_labels(add_contour_label(mask, 5), BLACK, VOC_RED, VOC_VOID)),
    "white border": lambda mask: encode_image(map_labels(add_border_label(mask), BLACK, (111, 74, 0), WHITE)),
    "index 0 white": lambda mask: encode_indexed(~mask, {0: WHITE}),
    "index 255 black": lambda mask: encode_indexed(map_labels(mask, 255, 0), {0: WHITE}),
    "index 0 bright": lambda mask: encode_indexed(mask, {0: YELLOW, 1: (50, 50, 50)}),
    "varying palette order": encode_with_varying_palette_order,
    "GIF": lambda mask: encode_image(map_labels(mask, 0, 255), "GIF"),
    "colormap": lambda mask: encode_image(map_labels(mask, PURPLE, YELLOW)),
    "dark on bright color": lambda mask: encode_image(map_labels(mask, YELLOW, PURPLE)),
    "red on white": lambda mask: encode_image(map_labels(mask, WHITE, (255, 0, 0))),
    "colormap JPEG": lambda mask: encode_image(map_labels(mask, PURPLE, YELLOW), "JPEG", quality=90),
}


@pytest.mark.parametrize("are_predictions", [False, True])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoding_gives_the_same_masks(encoder, are_predictions):
    np.testing.assert_array_equal(
        read_masks(map(ENCODERS[encoder], MASKS), are_predictions=are_predictions), MASKS
    )


@pytest.mark.parametrize("encoder", ["0/1", "JPEG", "index 255 black", "colormap", "VOC colors"])
def test_black_and_white_masks_can_be_mixed_with_one_other_encoding(encoder):
    contents = [ENCODERS[encoder if index == 3 else "0/255"](mask) for index, mask in enumerate(MASKS)]
    if encoder == "colormap":  # Its background is a third color.
        with pytest.raises(DataError, match="lesion_value"):
            read_masks(contents)
    else:
        np.testing.assert_array_equal(read_masks(contents), MASKS)


def test_mask_with_only_void_pixels_is_empty():
    contents = [encode_image(map_labels(add_border_label(mask), 0, 1, 255)) for mask in MASKS]
    np.testing.assert_array_equal(read_masks(contents), MASKS)


def test_black_and_white_masks_are_decoded_once(monkeypatch):
    calls, decode_mask = [], mask_values.decode_mask
    monkeypatch.setattr(
        mask_values, "decode_mask", lambda *args, **kwargs: calls.append(1) or decode_mask(*args, **kwargs)
    )
    read_masks(map(ENCODERS["0/255"], MASKS))
    assert len(calls) == len(MASKS)


@pytest.mark.parametrize("are_predictions", [False, True])
@pytest.mark.parametrize(
    ("values", "expected_line", "one_class", "two_classes"),
    [
        ((0, 1, 2), "2: 0.521%", "1", "1+2"),
        ((0, 128, 255), "255: 0.521%", "128", "128,255"),
        ((BLACK, VOC_RED, (0, 128, 0)), "#008000: 0.521%", "128,0,0", "#800000+green"),
    ],
)
def test_three_classes_require_the_setting(values, expected_line, one_class, two_classes, are_predictions):
    labels = np.array([add_square_label(mask) for mask in MASKS])
    contents = list(map(encode_image, map_labels(labels, *values)))
    setting = "data.prediction_value" if are_predictions else "data.lesion_value"
    with pytest.raises(DataError, match=f"(?s){expected_line} of the pixels, in 5 of 5 files.*{setting}"):
        read_masks(contents, are_predictions=are_predictions)
    np.testing.assert_array_equal(read_masks(contents, value=one_class, are_predictions=are_predictions), MASKS)
    np.testing.assert_array_equal(read_masks(contents, value=two_classes), labels > 0)
    for value, message in (("7", "none of them contains 7"), ("mole", "neither a number nor a color")):
        with pytest.raises(DataError, match=message):
            read_masks(contents, value=value)


def test_palette_class_is_selected_by_index_or_color():
    contents = [encode_indexed(add_square_label(mask), {1: VOC_RED, 2: YELLOW}) for mask in MASKS]
    with pytest.raises(DataError, match="3 classes"):
        read_masks(contents)
    for value in ("1", "#800000"):
        np.testing.assert_array_equal(read_masks(contents, value=value), MASKS)


@pytest.mark.parametrize("are_predictions", [False, True])
@pytest.mark.parametrize(
    "encode_mask",
    [
        lambda mask: encode_image(map_labels(mask, 0, 1), "JPEG", quality=100),
        lambda mask: encode_image(
            map_labels(add_contour_label(mask, 15), BLACK, VOC_RED, YELLOW), "JPEG", quality=95
        ),
        lambda mask: encode_image(map_labels(add_contour_label(mask), 0, 1, 2)),
        lambda mask: encode_image(map_labels(add_contour_label(mask), 0, 1, 255), "JPEG", quality=100),
        lambda mask: encode_image(map_labels(mask, PURPLE, PURPLE)),
        lambda mask: encode_image(blur_mask(mask) * 10 - 5, "TIFF"),
        lambda mask: encode_image(IMAGE),
    ],
)
def test_ambiguous_encoding_is_rejected(encode_mask, are_predictions):
    with pytest.raises(DataError, match=r"_value|not a mask"):
        read_masks(map(encode_mask, MASKS), are_predictions=are_predictions)


@pytest.mark.parametrize(
    ("full_scale", "dtype"),
    [(1, np.float32), (100, np.uint8), (255, np.uint8), (255, np.uint16), (65535, np.uint16)],
)
def test_probabilities_are_thresholded_at_half_of_the_shared_scale(full_scale, dtype):
    probability_maps = [(peak * full_scale * blur_mask(MASKS[1], 4)).astype(dtype) for peak in (1, 0.7, 0.3, 0)]
    actual = read_masks([encode_image(values, "TIFF") for values in probability_maps], are_predictions=True)
    np.testing.assert_array_equal(actual, np.array(probability_maps) >= full_scale / 2)


def test_low_probabilities_give_empty_mask_if_scale_is_known():
    assert not read_masks([encode_image(np.full((9, 9), 0.02, np.float32), "TIFF")], are_predictions=True).any()
    contents = [encode_image(np.uint8(60 * blur_mask(MASKS[1], 4)))]
    with pytest.raises(DataError, match="full-scale value is unknown"):
        read_masks(contents, are_predictions=True)
    assert not read_masks(contents, value="255", are_predictions=True).any()


def test_real_masks_in_mixed_modes(assets):
    files = list_directory_images(assets / "data/ham10000_val/masks")  # Some palettes start with white.
    reader = MaskReader(files)
    for file in files:
        expected = np.asarray(Image.open(file.path).convert("L")) > 127
        np.testing.assert_array_equal(reader.read(file).to_array(), expected)


def test_jpeg_ringing_does_not_make_a_dim_mask_a_probability_map():
    mask = MASKS[1] | (np.indices((60, 80)).sum(0) % 2 == 0) & np.roll(MASKS[1], 3, 1)
    contents = [encode_image(map_labels(mask, 0, 128), "JPEG", quality=50)]
    np.testing.assert_array_equal(read_masks(contents, are_predictions=True), read_masks(contents))


def test_lossy_probability_map_may_be_nearly_black():
    contents = [encode_image(np.uint8(peak * blur_mask(MASKS[1])), "JPEG") for peak in (255, 3)]
    np.testing.assert_array_equal(read_masks(contents, are_predictions=True), [MASKS[1], MASKS[0]])


def test_uniform_masks_are_empty_or_full():
    assert not read_masks([encode_image(Image.new("L", (4, 4), 2), "JPEG")]).any()
    assert not read_masks([encode_image(Image.new("RGBA", (4, 4), (*WHITE, 0)))]).any()
    assert read_masks([encode_image(Image.new("L", (4, 4), 255))]).all()
    assert read_masks([encode_image(Image.new("L", (4, 4), 1))]).all()
