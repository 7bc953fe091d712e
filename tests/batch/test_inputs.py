import io
import os
import tarfile
import warnings
import zipfile

import pytest

pytest.importorskip("ray.data")

from pyarrow import fs

from mcan_jax import DataError, UserError
from mcan_jax.batch import archives, listing

IMAGE_MEMBERS = [("train/a/1.jpg", b"first"), ("train/b/1.JPG", b"second"), ("train/a/1.jpg", b"third")]
OTHER_NAMES = (
    *("LICENSE.txt", "train/a/1.json", "__MACOSX/train/a/._1.jpg", "train/.thumbnails/1.png"),
    *("train/a/1_segmentation.png", "train/a/1_superpixels.png", "train/masks/1.png"),
)


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive, warnings.catch_warnings(action="ignore"):
            archive.mkdir("directory.jpg")
            for name, content in members:
                archive.writestr(name, content)
        return
    with tarfile.open(path, f"w:{path.suffix.removeprefix('.').replace('tar', '')}") as archive:
        for name, content in members:
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def read_archive(path):
    filesystem = fs.LocalFileSystem()
    rows = archives.read_members(filesystem, str(path), archives.list_members(filesystem, str(path)))
    return [(name.removeprefix(f"{path}/"), content) for name, content in rows]


def list_names(root, *addresses):
    result = listing.list_inputs(list(map(str, addresses or [root])), output_directory=f"{root}/results")
    return result.kind.name, [file.path.removeprefix(f"{root}/") for file in result.files]


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"content")


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.zst"])
def test_archive_yields_each_image_once_under_a_unique_path(tmp_path, name):
    write_archive(tmp_path / name, [*((name, b"other") for name in OTHER_NAMES), *IMAGE_MEMBERS])
    assert read_archive(tmp_path / name) == [*IMAGE_MEMBERS[:2], ("train/a/1.jpg#2", b"third")]


def test_tar_links_and_undecodable_names_are_read(tmp_path):
    write_archive(path := tmp_path / "a.tar", [("caf\udce9.jpg", b"first"), ("a.jpg", b"second")])
    with tarfile.open(path, "a") as archive:
        for name, target, link_type in (("b.jpg", "./a.jpg", tarfile.LNKTYPE), ("c.jpg", "x", tarfile.SYMTYPE)):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = link_type, target
            archive.addfile(info)
    assert [content for _, content in read_archive(path)] == [b"first", b"second", b"second", b""]
    assert read_archive(path)[0][0] == r"caf\udce9.jpg"


def test_corrupt_zip_member_does_not_stop_the_others(tmp_path):
    write_archive(path := tmp_path / "a.zip", IMAGE_MEMBERS)
    path.write_bytes(path.read_bytes().replace(b"second", b"SECOND"))
    assert [content for _, content in read_archive(path)] == [b"first", b"", b"third"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_truncated_archive_is_reported(tmp_path, name):
    write_archive(path := tmp_path / name, [("a.jpg", b"first"), ("b.jpg", os.urandom(100_000))])
    os.truncate(path, 50_000)
    with pytest.raises(DataError, match=f"{name} is corrupt or incomplete"):
        read_archive(path)


def test_directory_gives_images_or_else_archives_or_else_parquet_files(tmp_path):
    create_files(tmp_path, "README.md")
    with pytest.raises(UserError, match="holds no images"):
        list_names(tmp_path)
    create_files(tmp_path, "data/a.parquet", "_temporary/b.parquet", "results/part-0.parquet")
    assert list_names(tmp_path) == ("PARQUET", ["data/a.parquet"])
    create_files(tmp_path, "a.tar.gz", "b.ZIP", "._b.zip")
    assert list_names(tmp_path) == ("ARCHIVES", ["a.tar.gz", "b.ZIP"])
    create_files(tmp_path, "x/a.jpg", "x/a_segmentation.png")
    assert list_names(tmp_path, tmp_path, tmp_path / "x/a.jpg", tmp_path.as_uri()) == ("IMAGES", ["x/a.jpg"])


def test_remote_directory_is_selected_by_name(tmp_path, monkeypatch):
    create_files(tmp_path / "bucket", *OTHER_NAMES, "train/a/1.jpg")
    filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(listing, "resolve_address", lambda _: (filesystem, "bucket"))
    assert list_names("bucket") == ("IMAGES", ["train/a/1.jpg"])


def test_file_that_cannot_be_opened_is_reported(tmp_path):
    create_files(tmp_path, "a.jpg")
    (tmp_path / "b.jpg").symlink_to("missing.jpg")
    result = listing.list_inputs([str(tmp_path)], output_directory="")
    assert [file.path for file in result.files] == [f"{tmp_path}/a.jpg"]
    assert ["b.jpg' cannot be opened" in problem for problem in result.problems] == [True]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["b.jpg"], "does not exist"), (["a.7z"], "Extract it"), (["a.zip", "a.jpg"], "mix archives and images")],
)
def test_invalid_inputs_name_the_remedy(tmp_path, names, message):
    create_files(tmp_path, "a.7z", "a.zip", "a.jpg")
    with pytest.raises(UserError, match=message):
        list_names(tmp_path, *(tmp_path / name for name in names))
