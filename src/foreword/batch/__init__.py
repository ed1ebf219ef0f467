"""Turns datasets of conversations into ids, masks and counts: files on one machine, or a Ray dataset."""

from foreword.batch.files import Summary, tokenize_file
from foreword.batch.on_ray import read_lines, tokenize_dataset
from foreword.batch.settings import BatchError, Settings

__all__ = ["BatchError", "Settings", "Summary", "read_lines", "tokenize_dataset", "tokenize_file"]
