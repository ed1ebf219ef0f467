"""Text to ids and back, exactly as the checkpoint's `tokenizer.json` has it."""

from foreword.tokenizer.controls import ControlTokens, Occurrence
from foreword.tokenizer.tokenizer import TokenIds, Tokenizer

__all__ = ["ControlTokens", "Occurrence", "TokenIds", "Tokenizer"]
