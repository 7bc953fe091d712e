"""Times `--mode=serve` against `--mode=predict` on the same synthetic images, and checks that they agree."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import commands, inputs
from benchmarks.harness import BenchmarkOptions, ResultRow
from lesion_io import tables

CLIENT_COUNT = 16
IMAGE_SIZE = (1024, 768)


@contextlib.contextmanager
def start_server(*flags: str) -> Iterator[tuple[int, int]]:
    """Runs main.py with `flags` on a free loopback port, and yields the port and the PID once it listens."""
    command = [sys.executable, "main.py", "--port=0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "MCAN_TOKEN"}
    with subprocess.Popen(
        command, cwd=commands.REPOSITORY_ROOT, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            for line in process.stderr:
                if match := re.search(r"http://127.0.0.1:(\d+)", line):
                    yield int(match[1]), process.pid
                    return
                print(line, end="", file=sys.stderr)
            raise RuntimeError(f"{command} failed")
        finally:
            process.kill()


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    """Half of the requests ask for JSON, and half for a PNG mask. Startup time is excluded on both sides."""
    root, request_count = options.temp_directory, 10 * options.image_count
    jpegs = [jpeg for jpeg, _ in inputs.generate_pairs(IMAGE_SIZE)]
    image_count = max(request_count // 4, len(jpegs))  # Enough to measure the throughput of `--mode=predict`.
    images = inputs.write_repeated_files(jpegs, root / "images", "{}.jpg", image_count)

    def time_prediction(source: Path, output_name: str) -> float:
        flags = ["--mode=predict", f"--input={source}", f"--output={root / output_name}"]
        return commands.run_python(["main.py", *flags]).seconds

    time_prediction(images / "0.jpg", "warmup")
    predict_seconds = time_prediction(images, "all") - time_prediction(images / "0.jpg", "one")
    rows = {row["mask"]: row for row in tables.read_csv(root / "all/predictions.csv")}

    def send_requests(indices: range) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for position, index in enumerate(indices):
                format, mask_name = ("json", "png")[position % 2], f"{index % len(jpegs)}_segmentation.png"
                connection.request("POST", f"/predict?format={format}", jpegs[index % len(jpegs)])
                response = connection.getresponse()
                body = response.read()
                assert response.status == 200, body
                if format == "png":
                    assert body == (root / "all" / mask_name).read_bytes()
                else:
                    assert json.loads(body)["area"] == int(rows[mask_name]["area"])

    with start_server("--mode=serve") as (port, pid), ThreadPoolExecutor(CLIENT_COUNT) as clients:
        start_time, private_bytes = time.perf_counter(), []
        for start, stop in ((0, request_count // 4), (request_count // 4, request_count)):
            shards = (range(start + client, stop, CLIENT_COUNT) for client in range(CLIENT_COUNT))
            list(clients.map(send_requests, shards))
            private_bytes.append(commands.read_memory_usage(pid)[0])
        serve_seconds = time.perf_counter() - start_time
    name = f"serve, {request_count:,} requests from {CLIENT_COUNT} clients"
    baseline_seconds = predict_seconds / (image_count - 1)
    yield ResultRow(f"{name}, per image", "--mode=predict", serve_seconds / request_count, baseline_seconds)
    yield ResultRow(
        f"{name}, private memory", "after a quarter of them", private_bytes[1], private_bytes[0], "GB"
    )
