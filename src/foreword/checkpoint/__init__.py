"""A model's small files, and the facts in them."""

from foreword.checkpoint.checkpoint import Checkpoint
from foreword.checkpoint.configs import without_paths
from foreword.checkpoint.hub import locate

__all__ = ["Checkpoint", "locate", "without_paths"]
