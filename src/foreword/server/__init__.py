"""The HTTP edge: an ASGI app with vLLM's routes."""

from foreword.server.asgi import App
from foreword.server.models import ServedModel

__all__ = ["App", "ServedModel"]
