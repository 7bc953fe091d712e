"""Simulated clicks, and runs that use them together with an EMA and source weights."""

from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import ndimage

import mcan_jax
from lesion_io.errors import UserError
from mcan_jax.data import batches
from mcan_jax.data.click_encoding import NEGATIVE, PADDING, POSITIVE, accepts_clicks
from mcan_jax.models import interface
from mcan_jax.models.mobile_unet import MobileUNet
from mcan_jax.training import click_simulation
from mcan_jax.training.optimizer import Optimizer
from mcan_jax.training.state import create_train_state
from tests.helpers import sources
from tests.helpers.arrays import assert_close, sample_normal
from tests.helpers.toy_main import signal_at_step
from tests.helpers.user_models import ClickModel

KEYS = jax.random.split(jax.random.key(0), 128)
FIELDS = {
    "model.name": ClickModel,
    "data.source": "data",
    "data.image_size": 32,
    "train.batch_size": 4,
    "train.epochs": 2,
    "train.learning_rate": 0.05,
    "train.keep": "last",
}


def make_disk(x, y, radius):
    rows, columns = np.indices((128, 128))
    return np.hypot(columns - x, rows - y) <= radius


def get_values_at(mask, points):
    x, y = np.moveaxis((128 * np.asarray(points)).astype(int), -1, 0)
    return mask[y, x]


@jax.jit
def simulate_clicks(predicted, ground_truth, is_prompted=True):
    """Returns the clicks and the target for each of KEYS. The prediction is the same in every round."""

    def simulate_example(key):
        clicks, target = click_simulation.initialize_clicks(key, ground_truth.astype(np.float32), is_prompted)
        for round_index in range(click_simulation.ROUND_COUNT):
            clicks = click_simulation.add_corrective_clicks(key, clicks, predicted, target > 0.5, round_index)
        return clicks, target > 0.5

    return jax.vmap(simulate_example)(KEYS)


@pytest.fixture
def train(in_process):
    sources.write_split_source(Path("data"))
    return lambda workdir, fields: mcan_jax.train(mcan_jax.get_config("mcan:folder", FIELDS | fields), workdir)


def test_squared_depth_matches_scipy():
    mask = ndimage.gaussian_filter(sample_normal(30, 41), 3) > -0.02
    expected = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1] ** 2
    np.testing.assert_allclose(click_simulation.compute_squared_depth(mask), expected, rtol=1e-5)


def test_selection_click_makes_its_lesion_the_only_target():
    lesions = [make_disk(35, 40, 25), make_disk(100, 95, 8)]
    both = lesions[0] | lesions[1]
    clicks, targets = jax.device_get(simulate_clicks(both, both))
    has_selection = clicks.labels[:, 0] == POSITIVE
    assert 45 < has_selection.sum() < 83 and (targets[~has_selection] == both).all()
    for lesion, other in (lesions, lesions[::-1]):
        is_selected = has_selection & get_values_at(lesion, clicks.points[:, 0])
        assert is_selected.sum() > 15 and (targets[is_selected] == lesion).all()
        # The prediction has both lesions, so the only error is the other one.
        points, labels = clicks.points[is_selected, 1:], clicks.labels[is_selected, 1:]
        assert (
            set(labels.ravel()) == {NEGATIVE, PADDING} and get_values_at(other, points[labels != PADDING]).all()
        )
        assert (labels == PADDING).all(1).any()
    assert get_values_at(both, clicks.points[has_selection, 0]).all()


def test_corrective_clicks_lie_deep_in_errors_with_ground_truth_labels():
    ground_truth, predicted = make_disk(50, 60, 30), make_disk(75, 60, 30)
    clicks, _ = jax.device_get(simulate_clicks(predicted, ground_truth))
    points, labels = clicks.points[:, 1:], clicks.labels[:, 1:]
    assert set((labels != PADDING).sum(1)) == {0, 1, 2, 3, 4}
    for label, error in ((POSITIVE, ground_truth & ~predicted), (NEGATIVE, predicted & ~ground_truth)):
        depth = ndimage.distance_transform_edt(error)
        assert get_values_at(error, points[labels == label]).all()
        assert get_values_at(depth, points[labels[:, 0] == label, 0]).min() > 0.6 * depth.max()


def test_no_click_without_prompt_or_without_lesion_and_error():
    lesion, empty = make_disk(50, 60, 30), np.zeros((128, 128), bool)
    clicks, targets = simulate_clicks(empty, lesion, False)
    assert (clicks.labels == PADDING).all() and (targets == lesion).all()
    assert (simulate_clicks(empty, empty)[0].labels == PADDING).all()


def test_mobile_unet_click_layers_start_at_zero_and_are_unused_without_clicks():
    model, images = MobileUNet(clicks=True), sample_normal(1, 32, 32, 3)
    variables = interface.init_variables(model, seed=0, image_size=32)
    params = dict(variables["params"])
    assert not any(np.any(kernel) for kernel in jax.tree.leaves(params.pop("prompt")))
    without_clicks = variables | {"params": params}
    programs = [
        str(jax.make_jaxpr(lambda each, module=module: module.apply(each, images, train=False))(without_clicks))
        for module in (model, MobileUNet())
    ]
    assert programs[0].count("\n") == programs[1].count("\n")
    with pytest.raises(UserError, match="clicks=True"):
        MobileUNet().apply(without_clicks, images, train=False, click_maps=np.zeros((1, 32, 32, 4)))


def test_resume_is_exact_with_clicks_ema_recoloring_and_source_weights(train, monkeypatch):
    sources.write_flat_source(Path("more/train"), range(300, 303))
    sources.write_flat_source(Path("more/val"), [400])
    fields = {
        "model.clicks": True,
        "data.also": "folder:more",
        "train.source_weights": "1,2.5",
        "train.ema_decay": 0.9,
        "augment.recolor_probability": 0.3,
        "augment.close_up_probability": 0.3,
    }
    reference = train("reference", fields)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "iterate_training_batches", signal_at_step(5))
        train("resumed", fields)
    resumed = train("resumed", fields)
    assert [row | {"seconds": 0} for row in resumed.history] == [
        row | {"seconds": 0} for row in reference.history
    ]
    best = resumed.load_best_model().variables
    assert_close(best, reference.load_best_model().variables, 0)

    optimizer = Optimizer(resumed.read_config().train, steps_per_epoch=1)
    state, _ = resumed.latest_checkpoint.restore(target=create_train_state(best, optimizer, use_ema=True))
    assert state.step == 2 * (8 + 8) // 4
    assert_close(best, state.ema, 0)
    assert not np.array_equal(best["params"]["head"]["kernel"], state.trainable["head"]["kernel"])


def test_fine_tuning_adds_keeps_and_removes_click_layers(train):
    train("plain", {})
    added = train("added", {"train.init_from": "plain", "model.clicks": True, "train.keep": "best"})
    assert [row["epoch"] for row in added.history] == [1, 2]  # Epoch 0 would have untrained click layers.
    kernel = added.load_best_model().variables["params"]["prompt"]["kernel"]
    assert (kernel[:2] > 0).all()  # A positive click raises the logits around it.

    for _ in range(2):  # The second call resumes.
        kept = train("kept", {"train.init_from": "added"}).load_best_model()
    assert accepts_clicks(kept.config.model)
    assert (kept.variables["params"]["prompt"]["kernel"][:2] > kernel[:2]).all()

    removed = train("removed", {"train.init_from": "added", "model.clicks": False}).load_best_model()
    assert not accepts_clicks(removed.config.model) and set(removed.variables["params"]) == {"head", "norm"}
