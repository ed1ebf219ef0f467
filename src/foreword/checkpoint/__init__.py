"""A model's small files, and the facts in them."""

from foreword.checkpoint.checkpoint import Checkpoint
from foreword.checkpoint.files import locate, read_text

__all__ = ["Checkpoint", "locate", "read_text"]
