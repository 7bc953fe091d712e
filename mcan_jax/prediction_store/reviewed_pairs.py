"""Lists a prediction directory's reviewed masks with their images, so that it can be a `data.source`."""

from pathlib import Path

from lesion_io.errors import DataError, format_bullet_list
from lesion_io.file_listing import SourceFile
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory


def list_reviewed_pairs(directory: Path, notes: list[str]) -> list[tuple[SourceFile, SourceFile]]:
    """Returns the image and the mask of each accepted or corrected record, by name. It writes nothing.

    Args:
        directory: The prediction directory.
        notes: Messages for the user are appended to it.

    Raises:
        DataError: If no reviewed mask has its image.
    """
    predictions = PredictionDirectory(directory, read_only=True)
    problems = predictions.refresh()
    pairs, lost_files, record_count = [], [], 0
    for record in predictions.list_records():
        record_count += 1
        if not record.is_reviewed:
            continue
        if (image_path := predictions.get_image_path(record)) and not record.is_image_lost:
            image, mask = (
                SourceFile.from_path(path, record.name) for path in (image_path, directory / record.mask)
            )
            pairs.append((image, mask))
        else:
            lost_files.append(record.file or record.name)
    notes += problems
    if lost_files:
        message = (
            f"The images of {len(lost_files)} reviewed masks have been moved or changed. If moved, give their "
            f"new location once: mcan --mode=predict --input=IMAGES --output={directory}"
            f"{format_bullet_list(lost_files)}"
        )
        if not pairs:
            raise DataError(message)
        notes.append(message)
    if not pairs:
        raise DataError(
            f"{directory} holds predictions, and none of them has been reviewed. Accept or correct some with "
            f"mcan --mode=review --input=IMAGES --output={directory}"
        )
    notes.append(f"Of the {record_count} masks in {directory}, the {len(pairs)} reviewed ones are used.")
    return sorted(pairs, key=lambda pair: pair[0].id)
