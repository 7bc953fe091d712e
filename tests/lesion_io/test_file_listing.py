"""Listing of input directories."""

from pydicom import uid

from lesion_io import file_listing
from tests.lesion_io.samples import encode_dicom


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def test_scan_reports_archives(tmp_path):
    archives = ["a.ZIP", "b.tar.gz", "c.7z", "d.rar", "e.tgz", "visit/f.v2.tar"]
    write_files(tmp_path, dict.fromkeys([*archives, "image.jpg", "notes.txt", "._a.zip", ".cache/g.zip"], b""))
    files, (warning,) = file_listing.scan_input_directory(tmp_path)
    assert [file.id for file in files] == ["image"]
    assert "a.ZIP" in warning and "and 1 more" in warning and "Extract them" in warning
    assert file_listing.list_archives(tmp_path) == [tmp_path / name for name in archives]


def test_scan_skips_non_image_dicom_objects_but_not_corrupt_files(tmp_path):
    images = {"a.dcm": encode_dicom(), "IM1": encode_dicom(), "corrupt.dcm": b"text"}
    segmentation = encode_dicom(SOPClassUID=uid.SegmentationStorage)
    report = encode_dicom(SOPClassUID=uid.BasicTextSRStorage)
    write_files(tmp_path, images | {"masks/b.DCM": segmentation, "1.2.3": report})
    files, (warning,) = file_listing.scan_input_directory(tmp_path)
    assert {file.path.name for file in files} == set(images)
    assert "b.DCM (Segmentation)" in warning and "1.2.3 (Basic Text SR)" in warning
    assert len(file_listing.list_directory_images(tmp_path)) == 5


def test_symlink_cycle_is_not_followed(tmp_path):
    write_files(tmp_path, {"visit/a.jpg": b""})
    (tmp_path / "visit/parent").symlink_to(tmp_path)
    files, warnings = file_listing.scan_input_directory(tmp_path)
    assert [file.id for file in files] == ["a"] and not warnings
