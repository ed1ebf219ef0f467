"""Decodes a byte-level vocabulary from a table, which is several times quicker than the libraries' decoders."""

from collections.abc import Callable

# A byte-level vocabulary spells these bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_AS_LATIN_1 = str.maketrans(BYTE_OF)
_ALPHABET = frozenset(BYTE_OF)


class ByteTable(dict[int, str]):
    """Each token's bytes as Latin-1, which joins faster. Filled as tokens are met, so bounded by the vocabulary."""

    def __init__(self, spelling_of: Callable[[int], str | None]) -> None:
        self._spelling_of = spelling_of

    def __missing__(self, token_id: int) -> str:
        if (spelling := self._spelling_of(token_id)) is None:
            return ""
        is_bytes = _ALPHABET.issuperset(spelling)  # an added token need not be
        self[token_id] = data = spelling.translate(_AS_LATIN_1) if is_bytes else spelling.encode().decode("latin-1")
        return data

    def decode(self, ids: list[int]) -> str:
        return "".join(map(self.__getitem__, ids)).encode("latin-1").decode(errors="replace")
