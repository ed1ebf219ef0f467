"""An image's tokens from its size alone, so that counting and routing need no pixels."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np
from PIL import Image

from foreword.cache import BoundedCache
from foreword.errors import RequestError
from foreword.media.layout import Layout
from foreword.media.processor import Processor
from foreword.protocol.requests import JsonObject

_CACHE_BYTES = 8 << 20
_PROBE_SIZES = [(64, 48), (48, 64), (1400, 300), (300, 1400), (700, 150)]


class ImageLayouts:
    """The processor's count is trusted as far as probes bear it out. Otherwise it runs on a blank of that size."""

    def __init__(self, processor: Processor, options: JsonObject, may_probe: bool) -> None:
        self._processor = processor
        self._options = options
        self._may_probe = may_probe
        self._known: BoundedCache[Hashable, Layout] = BoundedCache(_CACHE_BYTES)

    def _from_blank(self, size: tuple[int, int], param: str) -> Layout:
        return self._processor.layout("image", Image.new("RGB", size), self._options, param)

    @cached_property
    def _probes(self) -> list[tuple[tuple[int, ...], Layout]]:
        """Empty unless each signature has one layout."""
        signatures = [self._processor.size_signature(size, self._options) for size in _PROBE_SIZES]
        if not self._may_probe or None in signatures:
            return []
        try:
            probes = [(it or (), self._from_blank(size, "")) for it, size in zip(signatures, _PROBE_SIZES, strict=True)]
        except RequestError:
            return []
        first = dict(reversed(probes))
        return probes if all(np.array_equal(first[signature].ids, layout.ids) for signature, layout in probes) else []

    @cached_property
    def is_a_run(self) -> bool:
        """Whether an image is its placeholder, repeated as often as the processor counts."""
        runs = (it.ids.tolist() == [it.placeholder] * signature[0] for signature, it in self._probes)
        return bool(self._probes) and all(runs)

    def of(self, size: tuple[int, int], param: str) -> Layout:
        return self._remembered(size, lambda: self._from_size(size, param))

    def _from_size(self, size: tuple[int, int], param: str) -> Layout:
        signature = self._processor.size_signature(size, self._options) if self._probes else None
        if not signature:
            return self._from_blank(size, param)
        if not self.is_a_run:
            return self._remembered(("signature", signature), lambda: self._from_blank(size, param))
        model = self._probes[0][1]
        fields = {key: np.full(signature[0], value[0]) for key, value in model.token_fields.items()}
        return replace(model, ids=np.full(signature[0], model.placeholder, np.uint32), token_fields=fields)

    def _remembered(self, key: Hashable, make: Callable[[], Layout]) -> Layout:
        layout = self._known.get(key)
        if layout is None:
            layout = make()
            self._known.put(key, layout, 16 * len(layout.ids) + 1000)
        return layout
