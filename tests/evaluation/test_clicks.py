"""The interactive evaluation: click placement, and the IoU after each click."""

from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import mcan_jax
from mcan_jax import UserError, cli
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation import clicks
from mcan_jax.evaluation.clicks import ClickScore
from tests.helpers import sources
from tests.helpers.commands import read_metrics
from tests.helpers.threshold_model import ThresholdModel

pytestmark = pytest.mark.usefixtures("in_process")


class DiskClickModel(nn.Module):
    """Segments dark pixels, and adds or removes a disk around each click."""

    clicks: bool = True

    @nn.compact
    def __call__(self, images, train, click_maps=None):
        gray = images.mean(-1)
        gray = (gray - gray.min((1, 2), keepdims=True)) / (jnp.ptp(gray, (1, 2), keepdims=True) + 1e-3)
        logits = 20 * (0.5 + self.param("shift", nn.initializers.zeros, ()) - gray)
        return logits if click_maps is None else logits + 15 * (click_maps[..., 1] - click_maps[..., 3])


def make_config(model):
    fields = {"data.source": "data", "data.image_size": 32, "train.batch_size": 4, "train.epochs": 1}
    return mcan_jax.get_config("mcan:folder", fields | {"model.name": model})


def find_reference_pixel(region):
    distances = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    return np.unravel_index(distances.argmax(), region.shape)


def select_reference_click(mask, ground_truth):
    regions = []
    for label, error in ((1, ground_truth & ~mask), (0, mask & ~ground_truth)):
        components, count = ndimage.label(error, np.ones((3, 3)))
        regions += [(components == index, label) for index in range(1, count + 1)]
    region, label = max(regions, key=lambda pair: pair[0].sum())
    row, column = find_reference_pixel(region)
    return column, row, label


@pytest.mark.parametrize("seed", range(12))
def test_click_matches_distance_transform_of_largest_error_region(seed):
    rng = np.random.default_rng(seed)
    shape, sigma = rng.integers(20, 300, 2), rng.choice([0.5, 3, 15])
    mask, ground_truth = (ndimage.gaussian_filter(rng.normal(size=shape), sigma) > 0 for _ in range(2))
    assert clicks.select_next_click(mask, ground_truth) == select_reference_click(mask, ground_truth)
    assert clicks.select_next_click(mask, mask) is None


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (30, 100), (62, 62)])
def test_image_edge_counts_as_border_and_first_maximum_wins(shape):
    region = np.ones(shape, bool)
    assert clicks.find_innermost_pixel(region) == find_reference_pixel(region)


def test_clicks_to_target_is_capped_and_counts_first_success():
    ious = [[0.9, 0.5, 0.9], [0.5, 0.85, 0.6], [0.1, 0.2, 0.9], [0.1, 0.2, 0.3]]
    summary = clicks.summarize_clicks([ClickScore(str(index), row, True) for index, row in enumerate(ious)])
    assert summary["iou"] == pytest.approx(np.mean(ious, 0).tolist())
    assert (summary["clicks_to_target"], summary["max_clicks"]) == ((0 + 1 + 2 + 2) / 4, 2)
    assert summary["target_not_reached"] == 0.25


def test_click_ious_are_those_of_predict_in_every_output(capsys, monkeypatch):
    sources.write_split_source(Path("data"), train=4, val=2, test=0)
    # The model segments the dark patch, so the shifted ground truth leaves errors of both kinds.
    for number, shift in enumerate((-12, 9, 20)):  # The ids also occur in train.
        image_path, mask_path = (Path(f"data/test/{kind}/case{number}.png") for kind in ("images", "masks"))
        sources.write_pair(image_path, mask_path, 300 + number, shape=(120, 160))
        Image.fromarray(np.roll(Image.open(mask_path), shift, 1)).save(mask_path)
    run = mcan_jax.train(make_config(DiskClickModel), "run")
    result, predictor = mcan_jax.evaluate(run, clicks=3), mcan_jax.load(run)

    expected = []
    for row in result.images:
        path = f"data/test/images/{row['id']}.png"
        ground_truth = np.asarray(Image.open(f"data/test/masks/{row['id']}.png").convert("L")) > 0
        masks, points, labels = [predictor.predict(path).mask], [], []
        for _ in range(3):
            x, y, label = select_reference_click(masks[-1], ground_truth)
            points, labels = [*points, (x, y)], [*labels, label]
            masks.append(predictor.predict(path, points=points, point_labels=labels).mask)
        expected.append([(mask & ground_truth).sum() / (mask | ground_truth).sum() for mask in masks])
        assert [row[name] for name in ("iou", "iou_click_1", "iou_click_2", "iou_click_3")] == expected[-1]
    assert result.clicks["iou"] == pytest.approx(np.mean(expected, 0).tolist())
    assert result.clicks["iou"][3] > result.clicks["iou"][0] == pytest.approx(result.per_image["iou"])
    assert result.clicks["without_original_image"] == 0
    for text in (str(result), result._repr_html_(), (result.folder / "report.html").read_text()):
        assert f"reach an IoU of 0.85: {result.clicks['clicks_to_target']:.2f}, capped at 3" in text

    cli.main(["--mode=eval", "--workdir=run", "--clicks=3", "--trust-model-code", "--output=again"])
    assert read_metrics("again")["clicks"] == read_metrics(result.folder)["clicks"]
    assert f"{result.clicks['iou'][3]:.4f}" in capsys.readouterr().out

    monkeypatch.setattr(Dataset, "get_image_files", lambda *_: [])  # As after deleting a downloaded source.
    without_source = mcan_jax.evaluate(run, clicks=1)
    assert "For 3 of the images no original file is available" in str(without_source)


def test_unsupported_clicks_are_rejected_before_data_is_prepared(data_dir):
    config = make_config(ThresholdModel)  # Its data.source does not exist.
    model_path = Path(__file__).parents[1] / "stored/model_format_2.safetensors"
    with pytest.raises(UserError, match=r"model\.clicks=True, and model_format_2\.safetensors was not"):
        mcan_jax.evaluate(model_path, config, clicks=3)
    with pytest.raises(UserError, match="Saved masks cannot respond to clicks"):
        mcan_jax.evaluate(config=config, predictions="masks", clicks=3)
    for count in (0, -1, 21, 1.5, "3"):
        with pytest.raises(UserError, match="clicks must be an integer from 1 to 20"):
            mcan_jax.evaluate(model_path, config, clicks=count)
    assert not data_dir.exists()
