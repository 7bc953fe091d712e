"""The optimizer and the training step, on models that compile quickly."""

import os
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import mcan_jax
from mcan_jax.data.batches import TrainingBatch
from mcan_jax.models import losses
from mcan_jax.models.interface import get_variable_shapes, init_variables
from mcan_jax.runtime import devices, execution
from mcan_jax.training import planning
from mcan_jax.training.optimizer import Optimizer
from mcan_jax.training.state import create_train_state
from mcan_jax.training.step import create_train_step
from mcan_jax.training.targets import TrainingExamples
from tests.helpers import sources
from tests.helpers.arrays import assert_close, sample_normal
from tests.helpers.user_models import BatchNormModel, ClickModel


class RandomDropModel(nn.Module):
    """It has what micro-batching could break: per-image randomness, and targets from the whole batch."""

    @nn.compact
    def __call__(self, images, *, train, keys=None):
        features = nn.Dense(4, name="trunk")(images) * jax.vmap(jax.random.bernoulli)(keys)[:, None, None, None]
        logits = nn.Dense(2, name="head")(features)
        return {"mask": logits[..., 0], "edge": logits[..., 1]}


def make_batch(count, shape=(32, 32)):
    pairs = [sources.make_pair(number, shape) for number in range(count)]
    pixels, masks = (np.stack(arrays).astype(np.uint8) for arrays in zip(*pairs, strict=True))
    return TrainingBatch(pixels, 255 * masks, np.zeros(count, np.float32))


def run_steps(model=None, *, accumulation_steps=1, thread_count=1, frozen_modules=(), steps=3, **spec_fields):
    """Returns the final state, and each step's loss."""
    model = model or RandomDropModel()
    spec = planning.create_step_spec(mcan_jax.get_config("mcan"), steps_per_epoch=1)
    spec = spec._replace(model=model, loss=losses.get_loss("bce_dice_edges"), **spec_fields)
    variables = init_variables(model, seed=0, image_size=8)
    state = create_train_state(
        variables, spec.optimizer, frozen_modules=frozen_modules, use_ema=spec.ema_decay > 0
    )
    state, step_losses = devices.put_on_devices(state, devices.REPLICATED), []
    executor = execution.MicroBatchExecutor(execution.MicroBatchPlan(accumulation_steps, thread_count))
    train_step = create_train_step(spec, executor)
    batch = make_batch(8, (32, 32) if spec.click_fraction else (30, 40))
    for _ in range(steps):
        state, loss = train_step(state, devices.put_on_devices(batch, devices.SHARDED))
        step_losses.append(float(loss))
    return state, step_losses


def run_click_steps():
    return run_steps(ClickModel(clicks=True), click_fraction=0.3, ema_decay=0.9)


@pytest.fixture(scope="module")
def full_batch_result():
    return run_steps()


def create_optimizer(recipe, **train_fields):
    config = mcan_jax.get_config(recipe, {f"train.{field}": value for field, value in train_fields.items()})
    optimizer = Optimizer(config.train, steps_per_epoch=10)
    return optimizer, optimizer.init({"swin": np.ones(2, np.float32)})


@pytest.mark.parametrize(("accumulation_steps", "thread_count"), [(4, 1), (2, 2)])
def test_micro_batches_match_full_batch_update(full_batch_result, accumulation_steps, thread_count):
    state, step_losses = run_steps(accumulation_steps=accumulation_steps, thread_count=thread_count)
    assert step_losses == pytest.approx(full_batch_result[1], rel=1e-5)
    assert_close(state.trainable, full_batch_result[0].trainable)
    assert float(state.epoch_loss.compute()) == pytest.approx(np.mean(step_losses))


def test_accelerator_step_matches_cpu_and_never_blocks(full_batch_result, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    monkeypatch.delattr(jax, "block_until_ready")
    assert run_steps(accumulation_steps=2)[1] == pytest.approx(full_batch_result[1], rel=1e-5)


def test_mcan_step_for_cuda_has_convolutions_and_no_barriers(monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    spec = planning.create_step_spec(mcan_jax.get_config("mcan"), steps_per_epoch=1)
    variables = get_variable_shapes(spec.model, image_size=32)
    state = jax.eval_shape(lambda variables: create_train_state(variables, spec.optimizer), variables)
    train_step = jax.jit(create_train_step(spec, execution.MicroBatchExecutor(execution.MicroBatchPlan())))
    program = train_step.trace(state, make_batch(2)).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("stablehlo.convolution") > 50 and "optimization_barrier" not in program


def test_two_devices_match_one_with_batch_norm_dropout_and_clicks(full_batch_result):
    program = (
        "import jax; from tests.training.test_step import BatchNormModel, run_click_steps, run_steps;"
        "print(jax.device_count(), *run_steps(accumulation_steps=2)[1], *run_steps(BatchNormModel())[1],"
        "*run_click_steps()[1])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    )
    expected = [2, *full_batch_result[1], *run_steps(BatchNormModel())[1], *run_click_steps()[1]]
    assert list(map(float, output.split())) == pytest.approx(expected, rel=1e-4)


def test_batch_stats_are_averaged_over_micro_batches():
    full_batch, accumulated, threaded = (
        run_steps(BatchNormModel(), steps=1, **plan)[0].statistics["batch_stats"]["BatchNorm_0"]
        for plan in ({}, {"accumulation_steps": 2}, {"thread_count": 2})
    )
    assert np.abs(full_batch["mean"]).max() > 0
    assert_close(accumulated["mean"], full_batch["mean"], floor=0.01)
    assert_close(threaded, accumulated, 0)


def test_frozen_module_has_no_update_and_no_optimizer_state():
    state, _ = run_steps(frozen_modules=["trunk"], ema_decay=0.9)
    initial = init_variables(RandomDropModel(), seed=0, image_size=8)["params"]["trunk"]
    assert_close(state.frozen["trunk"], initial, 0)
    assert_close(state.eval_variables["params"]["trunk"], initial, 0)
    moment_sizes = [leaf.size for leaf in jax.tree.leaves(state.optimizer) if leaf.ndim]
    assert moment_sizes == [10, 10]  # Only the head's weights.


def test_ema_averages_weights_and_batch_stats_and_does_not_affect_training():
    expected = init_variables(BatchNormModel(), seed=0, image_size=8)
    for steps, decay in ((1, 2 / 11), (2, 0.2)):  # The warm-up's decay, and then the configured one.
        variables = run_steps(BatchNormModel(), steps=steps)[0].variables
        expected = jax.tree.map(
            lambda old, new, decay=decay: decay * old + (1 - decay) * new, expected, variables
        )
    state, _ = run_steps(BatchNormModel(), steps=2, ema_decay=0.2)
    assert_close(state.eval_variables, expected, 1e-5, floor=0.1)
    assert_close(state.variables, variables, 1e-5, floor=0.1)


def test_plan_micro_batches(monkeypatch):
    monkeypatch.setattr(execution, "CPU_COUNT", 4)
    assert execution.plan_micro_batches(24, max_device_batch_size=4) == (6, 1)
    assert execution.plan_micro_batches(10, max_device_batch_size=4, allow_threads=True) == (5, 2)
    assert execution.plan_micro_batches(8, max_device_batch_size=8, allow_threads=True) == (1, 4)
    assert execution.plan_micro_batches(5, max_device_batch_size=5, allow_threads=True) == (1, 1)
    assert execution.plan_micro_batches(16, max_device_batch_size=100, ghost_batch_size=8) == (1, 2)
    assert execution.plan_micro_batches(16, max_device_batch_size=8, ghost_batch_size=8) == (2, 1)


def test_plan_follows_device_memory_and_uses_no_threads_with_batch_stats(monkeypatch):
    config = mcan_jax.get_config("mcan", {"model.name": BatchNormModel})
    spec = planning.create_step_spec(config, steps_per_epoch=1)
    variables = get_variable_shapes(spec.model, image_size=128)
    assert planning.create_micro_batch_plan(config, spec, variables) == (1, 1)
    monkeypatch.setattr(devices, "get_memory_limit", lambda: 2 * 2**20)
    assert planning.create_micro_batch_plan(config, spec, variables).accumulation_steps in (4, 8)


@pytest.mark.parametrize(("is_cpu", "expected_reads"), [(True, [2, 0, 0, 1]), (False, [2, 0, 1])])
def test_examples_are_cached_only_on_accelerator(monkeypatch, is_cpu, expected_reads):
    class RecordingList(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    monkeypatch.setattr(devices, "is_cpu", lambda: is_cpu)
    reads, batch = [], make_batch(3)
    examples = RecordingList({"image": pixels, "mask": batch.masks[0] // 255} for pixels in batch.pixels.copy())
    training_examples = TrainingExamples(examples, image_size=32)
    training_examples.read_batch([2, 0]).pixels[:] = 0
    np.testing.assert_array_equal(training_examples.read_batch([0, 1]).pixels, batch.pixels[:2])
    assert reads == expected_reads


def test_cosine_warms_up_and_decays_to_minimum():
    optimizer, state = create_optimizer("mcan", epochs=10)
    rates = [float(optimizer.get_learning_rate(step, state)) for step in (0, 5, 100)]
    assert rates == pytest.approx([4e-3 / 6, 4e-3, 4e-5])


def test_paper_cosine_repeats():
    optimizer, state = create_optimizer("mcan_paper")
    rates = [float(optimizer.get_learning_rate(10 * epoch, state)) for epoch in (0, 25, 50, 100)]
    assert rates == pytest.approx([1e-3, 5.5e-4, 1e-4, 1e-3])


def test_learning_rate_halves_after_more_than_ten_plateau_epochs():
    optimizer, state = create_optimizer("lcaunet_paper")
    rates = []
    for loss in [2.0, 1.0] + [1.0] * 11:
        state = optimizer.update_plateau_state(state, loss)
        rates.append(float(optimizer.get_learning_rate(0, state)))
    assert rates == pytest.approx([1e-4] * 12 + [5e-5])


@pytest.mark.parametrize(
    ("name", "create_expected"),
    [
        ("optax:lamb", lambda rate: optax.lamb(rate, weight_decay=0.1)),
        ("optax:sgd", lambda rate: optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate))),
    ],
)
def test_other_optimizer_updates_each_array_as_in_optax(name, create_expected):
    overrides = {"train.optimizer": name, "train.weight_decay": 0.1, "train.clip_norm": 0}
    optimizer = Optimizer(mcan_jax.get_config("mcan", overrides).train, steps_per_epoch=1)
    params, gradients = (
        {"a": sample_normal(3, 2, seed=seed), "b": sample_normal(4, seed=seed)} for seed in (0, 1)
    )
    state = optimizer.init(params)
    actual, _ = optimizer.update(params, ravel_pytree(gradients)[0], state, 2)
    expected_optimizer = create_expected(optimizer.get_learning_rate(2, state))
    updates, _ = expected_optimizer.update(gradients, expected_optimizer.init(params), params)
    assert_close(jax.tree.map(np.subtract, actual, params), updates, 1e-3)


def test_rate_factors_apply_per_module():
    optimizer, _ = create_optimizer("lcaunet", warmup_share=0, weight_decay=0)
    params = {module: np.zeros(1, np.float32) for module in ("swin", "decoder", "heads")}
    updated, _ = optimizer.update(params, jax.tree.map(np.ones_like, params), optimizer.init(params), 0)
    assert [-float(updated[module][0]) for module in params] == pytest.approx([1e-4, 5e-4, 1e-2], rel=1e-4)


def test_jit_of_weighted_sum_plus_matmul_matches_eager():
    """XLA's CPU backend has miscompiled this fusion before, and a user's model may contain it."""

    def compute_weighted_sum(feature_maps, weights, biases):
        return (feature_maps * weights[:, :, None, None, None]).sum(1) + (weights @ biases)[:, :, None, None]

    arrays = sample_normal(2, 3, 8, 64, 96), sample_normal(2, 3), sample_normal(3, 8)
    assert_close(devices.jit(compute_weighted_sum)(*arrays), compute_weighted_sum(*arrays))
