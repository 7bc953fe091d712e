"""Setting, sharing and removing scales in a review."""

import numpy as np
import pydicom
import pytest

from tests.helpers.fake_predictor import create_image, save_image
from tests.helpers.servers import encode_png, read_saved_mask, run_review, wait_for_row

NO_SCALE = (None, None)


@pytest.fixture(autouse=True)
def input_images(in_process):
    for seed, name in enumerate("abc"):
        save_image(f"images/{name}.png", seed)


def save_calibrated_dicom(path, *, seed, mm_per_pixel):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.VLPhotographicImageStorage
    dataset.set_pixel_data(np.asarray(create_image(seed)), "RGB", 8)
    dataset.PixelSpacing, dataset.PixelSpacingCalibrationType = [mm_per_pixel] * 2, "FIDUCIAL"
    dataset.save_as(path, enforce_file_format=True)


def get_scales(client):
    return {name: (image["mmPerPixel"], image["scaleSource"]) for name, image in client.get_images().items()}


def set_scale(client, name, mm_per_pixel, scope):
    body = {"pixels": 10, "millimeters": 10 * mm_per_pixel, "scope": scope}
    assert client.post_edit(client.get_images()[name], "set-scale", **body).ok


def remove_scale(client, name, source):
    assert client.post_edit(client.get_images()[name], "remove-scale", source=source).ok


def upload_image(client, name, seed):
    assert client.post("/api/images", files={"file": (f"{name}.png", encode_png(create_image(seed)))}).ok


def test_shared_scale_applies_to_one_image_size_and_keeps_more_specific_scales():
    save_image("images/large.png", 5, size=(120, 90))
    save_calibrated_dicom("images/scan.dcm", seed=4, mm_per_pixel=0.02)
    with run_review("images") as client:
        set_scale(client, "b", 0.5, "image")
        set_scale(client, "a", 0.1, "shared")
        assert list(get_scales(client).values()) == [
            (0.1, "shared"),
            (0.5, "manual"),
            (0.1, "shared"),
            NO_SCALE,
            (0.02, "dicom"),
        ]
        set_scale(client, "a", 0.2, "shared")
    save_image("images/later.png", 6, size=(72, 96))
    with run_review("images") as client:
        upload_image(client, "upload", 7)
        assert [scale for scale, _ in get_scales(client).values()] == [0.2, 0.5, 0.2, None, 0.2, 0.02, 0.2]
    assert float(wait_for_row("later")["area_mm2"]) == pytest.approx(0.04 * read_saved_mask("later").sum())


def test_command_scale_applies_only_to_that_commands_inputs():
    save_calibrated_dicom("images/scan.dcm", seed=4, mm_per_pixel=0.02)
    save_image("others/d.png", 5)
    with run_review("others") as client:
        upload_image(client, "old_upload", 6)
        client.get_state()
    with run_review("images", mm_per_pixel=0.3) as client:
        upload_image(client, "new_upload", 7)
        client.get_state()
    save_image("images/later.png", 8)
    with run_review("images", "others") as client:
        actual = {name: scale for name, scale in get_scales(client).items() if scale != NO_SCALE}
    assert actual == dict.fromkeys("abc", (0.3, "command")) | {"scan": (0.02, "dicom")}


def test_command_scale_applies_to_uploads_if_there_is_no_input():
    with run_review() as client:
        upload_image(client, "old", 6)
    with run_review(mm_per_pixel=0.3) as client:
        upload_image(client, "new", 7)
        assert get_scales(client) == {"new": (0.3, "command"), "old": NO_SCALE}


def test_every_scale_can_be_removed_and_reveals_the_next():
    save_calibrated_dicom("images/scan.dcm", seed=4, mm_per_pixel=0.02)
    with run_review("images/scan.dcm", mm_per_pixel=0.3) as client:
        client.get_state()
    with run_review("images") as client:
        set_scale(client, "a", 0.1, "shared")
        set_scale(client, "scan", 0.5, "image")
        for expected in [(0.5, "manual"), (0.02, "dicom"), (0.3, "command"), (0.1, "shared")]:
            assert get_scales(client)["scan"] == expected
            for _ in range(2):  # A retry removes nothing more.
                remove_scale(client, "scan", expected[1])
    with run_review("images") as client:
        assert set(get_scales(client).values()) == {NO_SCALE}
    assert wait_for_row("scan")["diameter_mm"] == ""
