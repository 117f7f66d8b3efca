"""Whether the installed torch loads its format from before 1.6 safely. Torch 2.16 refuses to."""

import io
import pickle

import torch


def _loads_unzipped():
    torch.save(0, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        return torch.load(file, weights_only=True) == 0
    except pickle.UnpicklingError:
        return False


LOADS_UNZIPPED = _loads_unzipped()
ZIPPED = [True, False] if LOADS_UNZIPPED else [True]
