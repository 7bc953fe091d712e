"""Prediction with the default model, from Python and from the command line."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import mcan_jax
from benchmarks import perturbations, robustness
from lesion_io.errors import DataError, UserError
from lesion_io.images import synthetic_images
from mcan_jax import cli
from tests.helpers.commands import get_exit_message, read_rows
from tests.helpers.intensity_predictor import compute_iou

pytestmark = pytest.mark.usefixtures("in_process")
IMAGE, MASK = synthetic_images.generate_sample(np.random.default_rng(1))
PREDICT_FLAGS = ("--mode=predict", "--input=images")


@pytest.fixture(scope="module")
def model():
    return mcan_jax.load()


def save_images(*names, image=IMAGE, **options):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        image.save(name, **options)


def test_path_pil_image_and_arrays_give_equal_results(model):
    save_images("image.png")
    result = model.predict("image.png")
    assert compute_iou(result.mask, MASK) > 0.6
    np.testing.assert_array_equal(result.mask, result.probability >= model.threshold)
    for source in (Path("image.png"), IMAGE, IMAGE.convert("RGBA"), np.asarray(IMAGE), np.asarray(IMAGE) / 255):
        np.testing.assert_array_equal(model.predict(source).probability, result.probability)


def test_unpickled_predictor_saves_a_named_result(model):
    result = pickle.loads(pickle.dumps(model)).predict(IMAGE, name="ISIC_0000001")
    assert result.save("predictions") == Path("predictions/ISIC_0000001_segmentation.png")
    np.testing.assert_array_equal(Image.open("predictions/ISIC_0000001_segmentation.png"), result.mask)


def test_real_images_at_native_resolution(model, assets):
    directory = assets / "data/isic2017_native_sample"
    masks = sorted(directory.glob("*Validation_Part1*/*.png"))
    image_paths = [
        directory / "ISIC-2017_Validation_Data" / mask.name.replace("_segmentation.png", ".jpg")
        for mask in masks
    ]
    scores = [
        compute_iou(model.predict(source).mask, Image.open(mask))
        for source, mask in zip(image_paths, masks, strict=True)
    ]
    assert len(scores) == 20 and np.mean(scores) > 0.7


@pytest.mark.parametrize("shape", [(64, 64), (192, 256), (900, 1200)])
def test_constant_images_and_noise_are_flagged(model, shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for image in (noise, noise[..., 0], *(np.full_like(noise, level) for level in (0, 128, 255))):
        result = model.predict(image)
        assert result.review and result.confidence == 0


def test_invalid_input_error_names_the_cause(model):
    with pytest.raises(DataError, match=r"absent\.jpg cannot be read"):
        model.predict("absent.jpg")
    with pytest.raises(UserError, match="floats from 0 to 1"):
        model.predict(np.asarray(IMAGE, np.float32))
    with pytest.raises(UserError, match=r"not \[3, 20, 30\]"):
        model.predict(np.zeros((3, 20, 30), np.uint8))


def test_directory_gives_exif_transposed_masks_overlays_and_csv(model):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_images("images/rotated.PNG", image=IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif)
    save_images("images/=1+1 é.v2.jpg", image=IMAGE.resize((800, 275)))
    save_images("images/more/tiny.bmp", image=IMAGE.resize((20, 20)))
    cli.main([*PREDICT_FLAGS, "--save=overlays"])

    table = {row["mask"]: row for row in read_rows(Path("predictions/predictions.csv"))}
    sizes = {"'=1+1 é.v2": (800, 275), "more/tiny": (20, 20), "rotated": IMAGE.size}
    assert list(table) == [f"{stem}_segmentation.png" for stem in sizes]
    for (stem, size), row in zip(sizes.items(), table.values(), strict=True):
        mask, overlay = (
            Image.open(f"predictions/{stem.lstrip(chr(39))}_{kind}.png") for kind in ("segmentation", "overlay")
        )
        assert (mask.mode, mask.size, overlay.size) == ("1", size, size)
        assert int(row["area"]) == np.count_nonzero(mask)
        assert tuple(int(row[edge]) for edge in ("left", "top", "right", "bottom")) == mask.getbbox()
    np.testing.assert_array_equal(mask, model.predict(IMAGE).mask)


def test_unreadable_files_are_reported_and_others_are_processed():
    save_images("images/good.png", "images/truncated.jpg")
    Path("images/truncated.jpg").write_bytes(Path("images/truncated.jpg").read_bytes()[:2000])
    message = get_exit_message(*PREDICT_FLAGS, "--input=absent.jpg")
    assert all(name in message for name in ("truncated.jpg", "absent.jpg"))
    assert [row["file"] for row in read_rows(Path("predictions/predictions.csv"))] == ["images/good.png"]


def test_only_unmodified_predictions_are_overwritten():
    save_images("images/drawn.png", "images/corrected.png", "images/unmodified.png")
    save_images("images/drawn_segmentation.png", image=MASK)
    assert "drawn_segmentation.png: it has no valid" in get_exit_message(*PREDICT_FLAGS, "--output=images")
    corrected = Image.open("images/corrected_segmentation.png")
    corrected.putpixel((0, 0), 1)
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(*next(iter(corrected.text.items())))
    corrected.save("images/corrected_segmentation.png", pnginfo=png_info)

    before = {path: path.read_bytes() for path in Path("images").glob("*.png")}
    message = get_exit_message(*PREDICT_FLAGS, "--output=images", "--config.predict.threshold=0.9")
    assert "drawn_segmentation.png: it has no valid" in message and "Corrected by a person: 1" in message
    changed = [path.name for path in Path("images").glob("*.png") if path.read_bytes() != before[path]]
    assert changed == ["unmodified_segmentation.png"]


def test_input_is_not_overwritten_even_if_it_is_a_previous_output():
    save_images("a.png")
    command = ["--mode=predict", "--input=a.png", "--output=."]
    cli.main(command)
    assert "is an input" in get_exit_message(
        *command, "--input=a_segmentation.png", "--config.predict.threshold=0.9"
    )


def test_uncommon_image_suffixes_are_not_skipped():
    save_images("images/good.jfif", format="JPEG")
    Path("images/phone.HEIC").write_bytes(bytes(100))
    assert "phone.HEIC cannot be read" in get_exit_message(*PREDICT_FLAGS)
    assert Path("predictions/good_segmentation.png").exists()


def test_csv_keeps_existing_rows_and_unrelated_csv_is_not_overwritten():
    save_images("=first.png", "second.png")
    for name in ("=first.png", "second.png", "=first.png"):
        cli.main(["--mode=predict", f"--input={name}"])
    table = Path("predictions/predictions.csv")
    assert [row["file"] for row in read_rows(table)] == ["'=first.png", "second.png"]
    table.write_text("my,notes\n")
    assert "Cannot overwrite" in get_exit_message("--mode=predict", "--input=second.png")
    assert table.read_text() == "my,notes\n"


def test_ensemble_averages_probabilities_and_thresholds():
    overrides = {"predict.flips": True, "predict.level": 2, "predict.threshold": 0.7}
    path = mcan_jax.export("bundled-large", "other.safetensors", overrides=overrides)
    model, other, ensemble = mcan_jax.load(), mcan_jax.load(path), mcan_jax.load("bundled-large", path)
    other.ensemble.one_lesion = ensemble.ensemble.one_lesion = model.ensemble.one_lesion = False
    first, second, mean = (predictor.predict(IMAGE).probability for predictor in (model, other, ensemble))
    assert np.abs(first - second).max() > 0.01
    np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-6)
    assert ensemble.threshold == (model.threshold + 0.7) / 2


@pytest.mark.parametrize("name", ["bundled-large", "bundled"])
def test_robustness_to_borders_blur_and_lesion_free_skin(name, assets):
    predictor, pairs = mcan_jax.load(name), robustness.read_pairs(assets / "data/isic2017_small/val")[::8]

    def evaluate_perturbation(perturbation):
        return [
            robustness.evaluate_pair(predictor, pair)
            for pair in robustness.apply_perturbation(pairs, perturbation)
        ]

    def compute_mean_iou(perturbation):
        return np.mean([result.iou for result in evaluate_perturbation(perturbation)])

    baseline = compute_mean_iou(lambda source, mask, _: (source, mask))
    assert (
        min(map(compute_mean_iou, (perturbations.add_white_border, perturbations.blur_image)))
        > baseline - 0.1
        > 0.6
    )
    assert (
        np.mean([result.is_flagged for result in evaluate_perturbation(perturbations.crop_lesion_free_skin)])
        > 0.8
    )
