"""Text to ids and back, exactly as the checkpoint's `tokenizer.json` has it."""

from foreword.tokenizer.controls import ControlTokens, Occurrence, surround
from foreword.tokenizer.encoded import Encoded, Passage, ResumingEncoder
from foreword.tokenizer.tokenizer import TokenIds, Tokenizer

__all__ = ["ControlTokens", "Encoded", "Occurrence", "Passage", "ResumingEncoder", "TokenIds", "Tokenizer", "surround"]
