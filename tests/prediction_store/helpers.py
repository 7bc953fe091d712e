"""Commands and edits that the prediction store's tests share."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

from mcan_jax.prediction_store.bulk_prediction import predict_all
from tests.helpers.fake_predictor import FakePredictor, create_image, save_image

OUTPUT, TABLE, DATABASE = Path("out"), Path("out/predictions.csv"), Path("out/.mcan/records.sqlite")


def run_predict(*inputs, threshold=0.5, output=OUTPUT, **options):
    """Returns the summary, and how often the model ran."""
    predictor = FakePredictor(threshold)
    summary = predict_all(predictor, [Path(name) for name in inputs or ["images"]], output, **options)
    return summary, len(predictor.ensemble.calls)


def save_three_images():
    for seed, name in enumerate(("a.png", "b.png", "more/é.png")):
        save_image(f"images/{name}", seed)


def paint_mask(path, mode="L", box=(0, 0, 20, 10)):
    """Edits a mask as an image editor would, and returns the new file's bytes."""
    mask = Image.open(path).convert("L")
    mask.paste(255, box)
    mask.convert(mode).save(path)
    return Path(path).read_bytes()


def read_files(directory=OUTPUT):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_coco(directory=OUTPUT):
    return json.loads((directory / "predictions.coco.json").read_bytes())


def read_cells(path=TABLE):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def write_cells(rows, path=TABLE, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def add_column(heading, cells, path=TABLE, **options):
    rows = read_cells(path)
    write_cells([[*row, cell] for row, cell in zip(rows, [heading, *cells], strict=True)], path, **options)


def save_dicom(path, spacing, seed=0, *, is_calibrated=True):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientName = pydicom.uid.VLPhotographicImageStorage, "Roe^Ann"
    dataset.PixelSpacing = spacing
    if is_calibrated:
        dataset.PixelSpacingCalibrationType = "FIDUCIAL"
    dataset.set_pixel_data(np.asarray(create_image(seed)), "RGB", 8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)
