"""Finding the pickle in a `torch.save` file, in the zip format or in the one before it."""

import io
import pickle
import zipfile
from typing import IO

import torch

from tensorspecs.files.checkpoints.survey import Survey
from tensorspecs.files.errors import LoadError, brief
from tensorspecs.files.limits import MAX_BYTES
from tensorspecs.files.signatures import USE_INFER

ZIP_START = b"PK\x03\x04"
PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def survey_file(file: IO[bytes], size: int) -> Survey:
    """The survey of the pickle that holds the file's objects."""
    file.seek(0)
    start = file.read(len(_LEGACY_START))
    if start.startswith(ZIP_START):
        return Survey(io.BytesIO(_read_zipped_pickle(file, size)), size + MAX_BYTES)
    if start != _LEGACY_START:
        raise LoadError(
            "it is a plain pickle, which can run any code; if you trust it, open it with "
            "pickle.load and write it again with torch.save"
        )
    stream = io.BytesIO(file.read(MAX_BYTES))
    # The old format is four pickles in a row, and torch will load them all.
    _version, _platform, objects, _storages = (Survey(stream, size) for _ in range(4))
    return objects


def _read_zipped_pickle(file: IO[bytes], size: int) -> bytes:
    try:
        with zipfile.ZipFile(file) as archive:
            record = _find_pickle(archive.infolist(), size)
            if record.CRC == 0:  # torch can be told to leave the checksums out
                del record.CRC
            with archive.open(record) as content:
                return content.read(record.file_size)
    except LoadError:
        raise
    except Exception as error:  # zipfile has no one exception for a bad archive
        raise LoadError("it is a damaged zip archive; is it cut short?") from error


def _find_pickle(records: list[zipfile.ZipInfo], size: int) -> zipfile.ZipInfo:
    folder = records[0].filename.partition("/")[0] if records else ""
    pickles = [r for r in records if r.filename.lower() == f"{folder}/data.pkl".lower()]
    if len(pickles) != 1:
        raise LoadError(_describe_other_archive([record.filename for record in records]))
    if any(record.filename == f"{folder}/constants.pkl" for record in records):
        raise LoadError("it is a TorchScript program, which holds no specs")
    if pickles[0].file_size > MAX_BYTES:
        raise LoadError(f"apart from tensors it holds over {MAX_BYTES >> 20} MiB, the limit")
    if sum(record.file_size for record in records) > size + MAX_BYTES:
        raise LoadError(f"it unpacks to over {MAX_BYTES >> 20} MiB more than its size, the limit")
    return pickles[0]


def _describe_other_archive(names: list[str]) -> str:
    if names and all(name.endswith(".npy") for name in names):
        return f"it is a NumPy .npz archive, not one that torch.save wrote; {USE_INFER}"
    return f"it is a zip archive of {brief(names)}, not one that torch.save wrote"
