"""Writes mock datasets, with the real layouts and tiny images."""

import io
import shutil
import struct
import zlib

import numpy as np
from PIL import Image


def make_pair(number, shape=(30, 40)):
    """Returns an image and the mask of its dark rectangle, both seeded by `number`."""
    random = np.random.default_rng(number)
    mask = np.zeros(shape, bool)
    top, left = (random.integers(2, size // 2) for size in shape)
    mask[top : top + shape[0] // 3, left : left + shape[1] // 3] = True
    image = np.where(mask[..., None], 60, 200) + random.integers(-20, 20, (*shape, 3))
    return Image.fromarray(image.astype(np.uint8)), Image.fromarray(mask)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def encode_16_bit_png(rgb):
    """Encodes 16 bits per channel, which Pillow cannot write."""
    chunks = [
        b"IHDR" + struct.pack(">2I5B", rgb.shape[1], rgb.shape[0], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rgb)),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def write_pair(image_path, mask_path, number, shape=(30, 40)):
    image, mask = make_pair(number, shape)
    for path, content in ((image_path, image), (mask_path, mask.convert("L"))):
        path.parent.mkdir(parents=True, exist_ok=True)
        content.save(path)


def write_flat_source(directory, numbers):
    for number in numbers:
        write_pair(directory / f"images/case{number}.png", directory / f"masks/case{number}.png", number)
    return directory


def write_near_duplicate(directory, number, name):
    """Writes the pair `number` under another `name`, resized and recompressed."""
    for image, path in zip(make_pair(number), (f"images/{name}.jpg", f"masks/{name}.png"), strict=True):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        image.resize((70, 50)).save(directory / path, quality=75)


def write_split_source(directory, train=8, val=3, test=5):
    for start, (split, count) in enumerate({"train": train, "val": val, "test": test}.items()):
        write_flat_source(directory / split, range(100 * start, 100 * start + count))
    return directory


def write_isic(directory, archives, numbers_by_split):
    for split, numbers in numbers_by_split.items():
        images, masks = (directory / archive.name for archive in archives[split])
        for number in numbers:
            id = f"ISIC_{number:07d}"
            write_pair(images / f"{id}.jpg", masks / f"{id}_segmentation.png", number)
        shutil.copy(images / f"{id}.jpg", images / f"{id}_superpixels.png")
        for name in ("LICENSE.txt", "ATTRIBUTION.txt"):
            (images / name).write_text("CC0")
            (masks / name).write_text("CC0")
    return directory


def zip_directories(source, destination):
    for directory in source.iterdir():
        shutil.make_archive(destination / directory.name, "zip", source, directory.name)
    return destination


def write_ph2(directory, numbers):
    for number in numbers:
        id = f"IMD{number:03d}"
        case = directory / "PH2Dataset/PH2 Dataset images" / id
        image, mask = make_pair(number)
        images = {
            f"{id}_Dermoscopic_Image/{id}.bmp": image,
            f"{id}_lesion/{id}_lesion.bmp": mask.convert("RGB") if number % 3 == 0 else mask,
        }
        if number % 5 == 0:
            images |= {f"{id}_lesion/{id}_lesion.jpg": mask, f"{id}_roi/{id}_R1_Label4.bmp": make_pair(0)[1]}
        for name, content in images.items():
            (case / name).parent.mkdir(parents=True, exist_ok=True)
            content.save(case / name)
    return directory / "PH2Dataset"
