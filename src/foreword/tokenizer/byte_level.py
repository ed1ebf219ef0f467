"""Decodes a byte-level vocabulary from a table, which is several times quicker than the libraries' decoders."""

from collections.abc import Callable

# A byte-level vocabulary spells these bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class ByteTable(dict[int, bytes]):
    """Filled as tokens are met, so it is bounded by the vocabulary."""

    def __init__(self, spelling_of: Callable[[int], str | None]) -> None:
        self._spelling_of = spelling_of

    def __missing__(self, token_id: int) -> bytes:
        if (spelling := self._spelling_of(token_id)) is None:
            return b""
        is_bytes = BYTE_OF.keys() >= set(spelling)  # an added token need not be
        return self.setdefault(token_id, bytes(map(BYTE_OF.__getitem__, spelling)) if is_bytes else spelling.encode())

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")
