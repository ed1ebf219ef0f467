"""What a model's reply must look like, and how it is read."""

from foreword.answers.answers import Answers
from foreword.answers.derenderer import Derenderer

__all__ = ["Answers", "Derenderer"]
