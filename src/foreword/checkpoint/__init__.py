"""A model's small files, and the facts in them."""

from foreword.checkpoint.checkpoint import Checkpoint
from foreword.checkpoint.files import read_text
from foreword.checkpoint.hub import locate

__all__ = ["Checkpoint", "locate", "read_text"]
