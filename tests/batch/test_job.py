"""The tests that use `shared_ray` share one local Ray instance. Every instance is confined to loopback."""

import contextlib
import errno
import ipaddress
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("ray.data")

import psutil
import pyarrow as pa
import ray.data
from pyarrow import parquet

import mcan_jax
from mcan_jax import cli
from mcan_jax.batch import cluster, job
from tests.helpers.commands import get_exit_message, replace_flags

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


@pytest.fixture(scope="module")
def ray_directory(tmp_path_factory):
    """Starts Ray, and yields the working directory of its workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("ray"))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setattr(cluster, "CPU_COUNT", min(cluster.CPU_COUNT, 2))
        patch.setattr(job, "connect_to_ray", lambda _: contextlib.nullcontext())
        with cluster.connect_to_ray(None):
            yield directory


@pytest.fixture
def shared_ray(ray_directory, in_process, monkeypatch):
    monkeypatch.chdir(ray_directory)


def read_column(directory, key_column, column):
    """Returns `column` by key, after checking that no key is repeated."""
    rows = parquet.read_table(directory).to_pylist()
    assert len({row[key_column] for row in rows}) == len(rows)
    return {row[key_column]: row[column] for row in rows}


def list_shards(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).glob("*.parquet")}


def wait_until(get_result):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := get_result()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


@pytest.mark.usefixtures("shared_ray", "datasets")
def test_documented_commands_give_the_masks_of_predict(images, expected_masks, capsys):
    contents = [*images * 4, *[b"text"] * 4]
    names = [f"ISIC_{index:07d}.jpg" for index in range(len(contents))]
    masks = [*expected_masks * 4, *[None] * 4]
    Path("images").mkdir()
    with zipfile.ZipFile("images.zip", "w") as archive:
        for name, content in zip(names, contents, strict=True):
            Path("images", name).write_bytes(content)
            archive.writestr(f"train/{name}", content)
    photos = [{"bytes": content, "path": "same.jpg"} for content in contents]
    parquet.write_table(pa.table({"photo": photos, "id": names, "status": ["benign"] * 20}), "train.parquet")
    page = (ROOT / "docs/batch.md").read_text()
    commands = [shlex.split(line)[1:] for line in re.findall(r"^mcan .*", page, re.MULTILINE)]

    for command in commands:
        cli.main(command)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)

    assert capsys.readouterr().out.count("have `error` set: 4") == 3
    for directory, key_column, prefix in (
        ("results", "file", f"{Path.cwd()}/images.zip/train/"),
        ("masks", "file", f"{Path.cwd()}/images/"),
        ("labelled", "id", ""),
        ("from_ray", "id", ""),
    ):
        keys = [prefix + name for name in names]
        assert read_column(directory, key_column, "mask") == dict(zip(keys, masks, strict=True))
    assert (
        len(list_shards("results")) > 1 < len(list_shards("labelled"))
    )  # One file is split among the workers.
    assert set(read_column("labelled", "id", "status").values()) == {"benign"}
    assert "photo" not in parquet.read_table("labelled").column_names
    assert namespace["crop"].size == namespace["dataset"][0]["crop"].size == (224, 224)
    assert list(namespace["dataset"]["mask"]) == masks

    for command, directory in zip(commands[:2], ("results", "masks"), strict=True):
        expected = read_column(directory, "file", "mask")
        deleted_shard, _ = (shards := list_shards(directory)).popitem()
        deleted_count = parquet.read_metadata(deleted_shard).num_rows
        deleted_shard.unlink()
        cli.main(command)
        assert f": {deleted_count}. Kept from before: {20 - deleted_count}." in capsys.readouterr().out
        assert read_column(directory, "file", "mask") == expected
        assert shards.items() <= list_shards(directory).items()

    for flag, message in (
        ("--model=bundled", "another model"),
        ("--config.predict.level=1", "other predict fields"),
        ("--crop-size=64", "--crop-size=224, not 64"),
        ("--input=images", "--input=.*images.zip"),
    ):
        assert re.search(message, get_exit_message(*replace_flags(commands[0], flag)))


@pytest.mark.usefixtures("shared_ray")
def test_ray_data_blocks_have_one_schema(images):
    dataset = ray.data.from_items([{"image": images[0]}, {"image": b"text"}], override_num_blocks=2)
    first, second = ray.get(dataset.map_batches(mcan_jax.BatchPredictor()).materialize().to_arrow_refs())
    assert first.schema == second.schema
    assert not any(map(pa.types.is_null, first.schema.types))


@pytest.mark.usefixtures("shared_ray")
def test_error_in_a_worker_gives_one_message(images):
    command = ("--mode=batch", "--input=a.zip", "--output=empty")
    Path("a.zip").write_bytes(b"text")
    assert re.fullmatch(r"error: \S+a.zip is corrupt or incomplete.*", get_exit_message(*command))

    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.jpg", images[0])
        archive.infolist()[0].flag_bits |= 1
    assert re.fullmatch(r"error: \S+a.zip is encrypted.*", get_exit_message(*command))


def open_fifo_if_read(path):
    """Returns the write end of the FIFO at `path`, or None until a process opens it for reading."""
    try:
        return os.fdopen(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb")
    except OSError as error:
        assert error.errno == errno.ENXIO
        return None


def find_reader(processes, path):
    for process in processes:
        with contextlib.suppress(OSError):
            if any(link.readlink() == path for link in Path(f"/proc/{process.pid}/fd").iterdir()):
                return process
    return None


@pytest.mark.skipif(sys.platform != "linux", reason="It finds the worker through /proc")
def test_killed_worker_and_killed_driver_leave_each_image_once(images, expected_masks, tmp_path):
    # A worker blocks on a FIFO until the test acts, so each kill happens in the middle of a task.
    paths = [tmp_path / f"{index:02d}.jpg" for index in range(32)]
    worker_fifo, driver_fifo = paths[10], paths[31]
    for index, path in enumerate(paths):
        os.mkfifo(path) if path in (worker_fifo, driver_fifo) else path.write_bytes(images[index % 4])
    parquet.write_table(pa.table({"image": list(map(str, paths))}), tmp_path / "paths.parquet")
    output = tmp_path / "results"
    arguments = ["--mode=batch", f"--input={tmp_path}/paths.parquet", f"--output={output}"]
    script = "from mcan_jax import cli; from mcan_jax.batch import cluster; cluster.CPU_COUNT = 1; cli.main()"
    command = [sys.executable, "-c", script, *arguments]

    def replace_fifo(path):
        (tmp_path / "next").write_bytes(images[paths.index(path) % 4])
        (tmp_path / "next").replace(path)

    ray_files = tempfile.TemporaryDirectory()  # A killed driver leaves them. Sockets need a short path.
    driver = psutil.Popen(command, cwd=ROOT, env=os.environ | {"RAY_TMPDIR": ray_files.name})
    try:
        with wait_until(lambda: driver.poll() is not None or open_fifo_if_read(worker_fifo)):
            worker = wait_until(lambda: find_reader(driver.children(recursive=True), worker_fifo))
            replace_fifo(worker_fifo)
            worker.kill()
        with wait_until(lambda: driver.poll() is not None or open_fifo_if_read(driver_fifo)):
            processes = driver.children(recursive=True)
            check_network_isolation([driver, *processes])
            driver.kill()
            wait_until(lambda: not any(map(is_running, processes)))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            driver.kill()
        driver.wait()
        ray_files.cleanup()
    replace_fifo(driver_fifo)
    kept_shards, kept_count = list_shards(output), len(read_column(output, "file", "mask"))

    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    assert result.stderr == f"Images to predict: {32 - kept_count} of 32.\n"
    assert result.stdout.startswith(f"Rows written to {output}: {32 - kept_count}. Kept from before: ")
    assert kept_shards.items() < list_shards(output).items()
    assert read_column(output, "file", "mask") == dict(zip(map(str, paths), expected_masks * 8, strict=True))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def check_network_isolation(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(argument.endswith("dashboard.py") for argument in process.cmdline())
            addresses |= {
                end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end
            }
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
