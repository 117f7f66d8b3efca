"""Files of `torch.save`, read by torch's weights-only loader."""

from tensorspecs.files.checkpoints.loading import is_checkpoint, read_checkpoint

__all__ = ["is_checkpoint", "read_checkpoint"]
