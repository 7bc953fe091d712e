"""Random sequences of operations on a prediction directory, compared with a dictionary of expected values."""

import contextlib
import dataclasses
import itertools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mcan_jax.prediction_store.database import Database
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image
from tests.prediction_store.helpers import OUTPUT, TABLE, read_cells, read_coco, run_predict, write_cells

PATHS = [Path("images", directory, f"{name}.png") for directory in ("", "x", "y") for name in "abc"]
SIZES = ((48, 36), (40, 30))


class SimulatedKill(BaseException):
    pass


@dataclasses.dataclass
class ExpectedImage:
    path: Path
    size: tuple[int, int]
    reviewed_mask: np.ndarray | None = None
    manual_scale: float | None = None
    command_scale: float | None = None
    note: str = ""


@contextlib.contextmanager
def simulate_kill(step_count):
    """After `step_count` renames and write transactions, every further one fails, also in clean-up code."""
    counter = itertools.count()

    def guard(function):
        def call(*arguments):
            if next(counter) >= step_count:
                raise SimulatedKill
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SimulatedKill):
        patch.setattr(os, "replace", guard(os.replace))
        patch.setattr(Database, "write", guard(Database.write))
        yield


class StoreModel:
    """Applies each operation to the directory and to the expected values."""

    def __init__(self, seed):
        self.random, self.seeds = random.Random(seed), itertools.count()
        self.images, self.shared_scales, self.threshold = [], {}, 0.5

    def add_image(self):
        if len(self.images) < len(PATHS) - 2:
            image = ExpectedImage(self.choose_free_path(), self.random.choice(SIZES))
            self.images.append(image)
            FakePredictor(self.threshold).predict(save_image(image.path, next(self.seeds), image.size)).save(
                OUTPUT
            )

    def move_images(self, *, has_edits=False):
        for image in self.random.sample(self.images, 2):
            (path := self.choose_free_path()).parent.mkdir(exist_ok=True)
            self.random.choice((shutil.copy, shutil.move))(image.path, path)
            image.path.unlink(missing_ok=True)
            image.path = path
        self.predict_with_kill(has_edits=has_edits)

    def predict_with_kill(self, *, has_edits=False):
        self.threshold = self.random.choice((0.5, 0.7))
        with simulate_kill(self.random.randrange(16)):
            run_predict(threshold=self.threshold, save="overlays")
        if not has_edits:  # The kill may come before a user's edit has been taken in.
            read_verified_rows(OUTPUT)
        run_predict(threshold=self.threshold, save="coco")[0].check()

    def correct_mask(self):
        image, record = self.choose_record()
        mask = np.zeros(image.size[::-1], bool)
        mask[2 : self.random.randrange(8, 28), 3 : self.random.randrange(8, 38)] = True
        if self.random.random() < 0.5:
            Image.fromarray(mask).save(OUTPUT / record.mask)
            self.predict_with_kill(has_edits=True)
        else:
            with simulate_kill(self.random.randrange(16)):
                PredictionDirectory(OUTPUT).correct(record.id, mask, expected_checksum=record.mask_checksum)
                image.reviewed_mask = mask
            read_verified_rows(OUTPUT)
            # A killed correction may have been committed or not, but not in part.
            if not np.array_equal(PredictionDirectory(OUTPUT).load_mask(record.id)[1], mask):
                return
        image.reviewed_mask = mask

    def accept_mask(self):
        image, record = self.choose_record()
        directory = PredictionDirectory(OUTPUT)
        image.reviewed_mask = directory.read_mask(
            directory.accept(record.id, expected_checksum=record.mask_checksum)
        )

    def set_scale(self):
        (image, record), directory = self.choose_record(), PredictionDirectory(OUTPUT)
        scale = self.random.choice((None, self.random.randrange(1, 100) / 100))
        match self.random.choice(("manual", "command", "shared")):
            case "manual":
                image.manual_scale = scale
                directory.set_scale(record.id, scale) if scale else directory.remove_scale(record.id, "manual")
            case "command":
                image.command_scale = scale
                run_predict(image.path, threshold=self.threshold, mm_per_pixel=scale, remove_scale="command")
            case "shared":
                self.shared_scales[image.size] = scale
                directory.set_shared_scale(record.id, scale)

    def edit_note(self):
        image, (header, *rows) = self.random.choice(self.images), read_cells()
        if "note" not in header:
            header, rows = [*header, "note"], [[*row, ""] for row in rows]
        image.note = self.random.choice(("-1.5", "Müller", "a;b", "=A1", ""))
        next(row for row in rows if row[0] == str(image.path))[-1] = image.note
        self.random.shuffle(rows)
        write_cells([header, *rows], TABLE, self.random.choice(("cp1252", "utf-8")), self.random.choice(",;"))
        self.random.choice((self.move_images, self.predict_with_kill))(has_edits=True)

    def choose_free_path(self):
        return self.random.choice([path for path in PATHS if not path.exists()])

    def choose_record(self):
        image = self.random.choice(self.images)
        (record,) = (
            each for each in PredictionDirectory(OUTPUT).list_records() if each.file == str(image.path)
        )
        return image, record

    def verify(self):
        rows = list(read_verified_rows(OUTPUT).values())
        assert sorted(row["file"] for row in rows) == sorted(str(image.path) for image in self.images)
        assert len(list(OUTPUT.rglob("*_segmentation.png"))) == len(read_coco()["images"]) == len(rows)
        for image in self.images:
            row = next(row for row in rows if row["file"] == str(image.path))
            mask = image.reviewed_mask
            assert (row["status"] == "predicted") == (mask is None)
            if mask is None:
                mask = FakePredictor(self.threshold).predict(image.path).mask
            np.testing.assert_array_equal(Image.open(OUTPUT / row["mask"]), mask)
            scale = image.manual_scale or image.command_scale or self.shared_scales.get(image.size)
            assert (row["mm_per_pixel"], row.get("note", "")) == (str(scale or ""), image.note)
            assert row["image_status"] == "present"


@pytest.mark.parametrize("seed", range(3))
def test_no_correction_scale_or_user_value_is_lost_and_no_image_has_two_rows(seed, in_process):
    model = StoreModel(seed)
    for _ in range(3):
        model.add_image()
    run_predict(save="coco")
    operations = "add_image move_images predict_with_kill correct_mask accept_mask set_scale edit_note"
    for name in model.random.choices(operations.split(), k=30):
        getattr(model, name)()
        model.verify()
