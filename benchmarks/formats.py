"""Times prediction for each input format and output kind, against the default command plus the codec alone.

The default is from JPEG images to masks. The codec's time is that of the image library on all cores:

| Case | Codec |
|---|---|
| An input format | Decoding its files, less decoding the JPEG files as the default does |
| Overlays and crops | Decoding each JPEG again at the output's resolution, and encoding the output |
| Probability maps | Encoding the output |
| Any other | None |
"""

import functools
import io
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import pillow_heif
import pydicom
from PIL import Image, ImageCms

from benchmarks import commands, inputs
from benchmarks.harness import BenchmarkOptions, ResultRow
from lesion_io import tables
from lesion_io.images import formats, signed_jpeg
from lesion_io.images.input_image import MIN_DECODE_SCALE
from lesion_io.parallel import map_in_threads
from mcan_jax.geometry.crops import DEFAULT_MARGIN

DISTINCT_IMAGE_COUNT = 8
MIN_PIXEL_COUNT = 10_000_000
MODEL_INPUT_SIZE = (192, 192)
# Each case's flags, and the suffix of the images that it writes.
OUTPUT_CASES = {
    "--save=overlays": "_overlay.png",
    "--save=crops": "_crop.png",
    "--save=crops --crop-size=224 --crop-format=jpeg": "_crop.jpg",
    "--save=probability": "_probability.png",
    "--save=coco": None,
    "--save=labelme": None,
    "--mm-per-pixel=0.01": None,
}
ENCODER_OPTIONS = {"PNG": {"compress_level": 1}, "JPEG": {"quality": signed_jpeg.QUALITY, "subsampling": 0}}


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    """The default's time is the mean of its runs before and after each case."""
    root, count, output_directory = options.temp_directory, options.image_count, options.temp_directory / "out"
    pairs = inputs.load_native_pairs(options.isic_directory, count=None)
    jpegs = [jpeg for jpeg, _ in pairs if np.prod(_open_image(jpeg).size) >= MIN_PIXEL_COUNT]
    jpegs = jpegs[: min(DISTINCT_IMAGE_COUNT, count)]

    def time_prediction(source: Path, *flags: str) -> float:
        shutil.rmtree(output_directory, ignore_errors=True)
        arguments = ["main.py", "--mode=predict", f"--input={source}", f"--output={output_directory}", *flags]
        return commands.run_python(arguments).seconds

    def time_decoding(files: Sequence[bytes]) -> float:
        return _time_tasks([functools.partial(_decode_file, file, MODEL_INPUT_SIZE) for file in files], count)

    def time_cases() -> Iterator[tuple[str, float, float]]:
        for flags, suffix in OUTPUT_CASES.items():
            seconds = time_prediction(jpeg_directory, *flags.split())
            tasks = _create_output_tasks(jpegs, output_directory, suffix) if suffix else []
            yield flags, seconds, _time_tasks(tasks, count) if tasks else 0
        for name, (suffix, convert) in FORMATS.items():
            files = list(map(convert, jpegs))
            seconds = time_prediction(inputs.write_repeated_files(files, root / name, "{}" + suffix, count))
            yield f"from {name}", seconds, max(time_decoding(files) - time_decoding(jpegs), 0)

    jpeg_directory = inputs.write_repeated_files(jpegs, root / "JPEG", "{}.jpg", count)
    time_prediction(jpeg_directory / "0.jpg")  # Warms the cache.
    seconds_before = time_prediction(jpeg_directory)
    for case, seconds, codec_seconds in time_cases():
        seconds_after = time_prediction(jpeg_directory)
        default_seconds, seconds_before = fmean((seconds_before, seconds_after)), seconds_after
        name = f"prediction, {count} {options.image_kind} images, {case}"
        baseline_name = f"JPEG to masks, {default_seconds:.1f} s, plus the codec, {codec_seconds:.1f} s"
        yield ResultRow(name, baseline_name, seconds, default_seconds + codec_seconds, "s")


def _time_tasks(tasks: Sequence[Callable[[], object]], count: int) -> float:
    """Returns the seconds for `count` calls on all cores, cycling through `tasks`."""
    tasks[0]()  # Imports the codec.
    start = time.perf_counter()
    for _ in map_in_threads(lambda index: tasks[index % len(tasks)](), range(count)):
        pass
    return time.perf_counter() - start


def _decode_file(content: bytes, min_size: tuple[int, int]) -> None:
    image = formats.open_image(content)
    image.draft("RGB", min_size)
    image.load()


def _create_output_tasks(jpegs: Sequence[bytes], directory: Path, suffix: str) -> list[Callable[[], object]]:
    """Returns the codec's work for each of `jpegs`, whose outputs are in the prediction `directory`."""
    rows = {Path(row["file"]).stem: row for row in tables.read_csv(directory / "predictions.csv")}

    def run_codec(jpeg: bytes, row: dict[str, str], output: Image.Image, output_format: str) -> None:
        width, height = int(row["width"]), int(row["height"])
        side = max(width, height)
        if "crop" in suffix and row["crop_source"] == "lesion":
            lesion_side = max(int(row["right"]) - int(row["left"]), int(row["bottom"]) - int(row["top"]))
            side = min(side, round(lesion_side * (1 + 2 * DEFAULT_MARGIN)))
        if "probability" not in suffix:
            scale = MIN_DECODE_SCALE * max(output.size) / side
            _decode_file(jpeg, (int(scale * width), int(scale * height)))
        inputs.encode_image(output.copy(), output_format, **ENCODER_OPTIONS[output_format])

    outputs = [Image.open(directory / f"{index}{suffix}") for index in range(len(jpegs))]
    return [
        functools.partial(run_codec, jpeg, rows[str(index)], output.copy(), str(output.format))
        for index, (jpeg, output) in enumerate(zip(jpegs, outputs, strict=True))
    ]


def _open_image(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg))


def _add_icc_profile(jpeg: bytes) -> bytes:
    """Embeds sRGB with green and blue swapped, because every non-sRGB profile costs the same to convert."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = srgb.replace(b"gXYZ", b"?XYZ").replace(b"bXYZ", b"gXYZ").replace(b"?XYZ", b"bXYZ")
    return inputs.encode_image(_open_image(jpeg), "JPEG", quality="keep", icc_profile=profile)


def _to_avif(jpeg: bytes) -> bytes:
    return inputs.encode_image(_open_image(jpeg), "AVIF", speed=10)


def _to_heic(jpeg: bytes) -> bytes:
    pillow_heif.from_pillow(_open_image(jpeg)).save(buffer := io.BytesIO(), enc_params={"preset": "ultrafast"})
    return buffer.getvalue()


def _to_dicom(jpeg: bytes, *, is_compressed: bool = False) -> bytes:
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.VLPhotographicImageStorage
    dataset.PixelSpacing, dataset.PixelSpacingCalibrationType = [0.01, 0.01], "FIDUCIAL"
    dataset.set_pixel_data(np.asarray(_open_image(jpeg)), "RGB", 8)
    if is_compressed:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dataset.PhotometricInterpretation = "YBR_FULL_422"
        dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate([jpeg]))
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def _to_compressed_dicom(jpeg: bytes) -> bytes:
    return _to_dicom(jpeg, is_compressed=True)


FORMATS: dict[str, tuple[str, Callable[[bytes], bytes]]] = {
    "JPEG with an ICC profile": (".jpg", _add_icc_profile),
    "JPEG in DICOM": (".dcm", _to_compressed_dicom),
    "uncompressed DICOM": (".dcm", _to_dicom),
    "AVIF": (".avif", _to_avif),
    "HEIC": (".heic", _to_heic),
}
