"""The first bytes of other formats, so that a refusal can say what a file is."""

#: How many of a file's first bytes tell its format.
START_BYTES = 512

USE_INFER = "to get a spec for its data, use infer"

_BY_START = {
    b"\x93NUMPY": f"a NumPy .npy array; {USE_INFER}",
    b"\x89HDF\r\n": f"an HDF5 file; {USE_INFER}",
    b"PAR1\x15": f"a Parquet table; {USE_INFER}",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with git lfs pull",
}


def is_safetensors(start: bytes) -> bool:
    """Whether a file starts with the length of a JSON header, in eight bytes, and that header."""
    return start[4:9] == b"\0\0\0\0{"


def other_format(start: bytes) -> str | None:
    """What a file with these first bytes is and what to do with it, if that is known."""
    return next((name for magic, name in _BY_START.items() if start.startswith(magic)), None)
