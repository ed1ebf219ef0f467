"""Images, audio and video. Only `pipeline.py` and what it imports need the `media` extra."""

from foreword.media.item import MediaItem, MediaLimits, SentMedia, has_media

__all__ = ["MediaItem", "MediaLimits", "SentMedia", "has_media"]
