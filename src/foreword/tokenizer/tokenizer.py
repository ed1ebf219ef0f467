"""fastokens wherever it can do the job, and `tokenizers`, loaded on first need, for the rest."""

import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import fastokens
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from foreword.checkpoint.preload import build_fast
from foreword.errors import LoadError, RequestError
from foreword.tokenizer.byte_level import ByteTable
from foreword.tokenizer.controls import ControlTokens, Occurrence
from foreword.tokenizer.dialect import EMPTY, VOWEL_SEPARATOR, has_unlike_regex, splits_separators_alike, words
from foreword.tokenizer.limits import check_for_slow_encoder, check_for_spelling, check_runs
from foreword.tokenizer.renamed import RenamedTokenizer

TokenIds = NDArray[np.uint32]

# Unicode's White_Space, which is what `lstrip` and `rstrip` of an added token take. Python's own set is larger.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_WORDS = "so a a a b of the end is it".split()
_SHORT_CHARACTERS = 1000
_NO_NORMALIZER = (None, {"type": "Sequence", "normalizers": []})


class AddedToken(msgspec.Struct):
    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _Model(msgspec.Struct):
    type: str | None = None
    unk_token: str | None = None
    unk_id: int | None = None


class _Spec(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


class Tokenizer:
    """Safe to share between threads. Encoding adds no special tokens; `affixes` has those."""

    def __init__(self, definition: str | None) -> None:
        """Without a definition it knows no token, for a model that is fed only ids and embeddings."""
        self._is_absent = definition is None
        definition = definition or EMPTY
        try:
            spec = msgspec.json.decode(definition, type=_Spec)
        except msgspec.DecodeError as error:
            raise LoadError(f"tokenizer.json is damaged or incomplete ({error}). Download it again.") from None
        self._definition = definition.encode()
        self._pre_tokenizer = spec.pre_tokenizer
        self._lock = threading.Lock()
        self._loaded_reference: tokenizers.Tokenizer | None = None
        self._renamed = lru_cache(maxsize=2)(lambda controls: RenamedTokenizer(self._reference, controls))
        self._fast = _load_fast(definition, spec)
        self._backend: Any = self._fast or self._reference
        self.is_fast = self._fast is not None
        self.normalizes = spec.normalizer not in _NO_NORMALIZER
        # `tokenizers` decodes such added tokens in their normalized form, and fastokens does not.
        self._respells_added = self.normalizes and any(t.normalized for t in spec.added_tokens)
        is_byte_level = (spec.decoder or {}).get("type") == "ByteLevel" and not self._respells_added
        self._byte_table = ByteTable(self._backend.id_to_token) if is_byte_level else None
        # `tokenizers` numbers added tokens itself, whatever the file says.
        self.added = {
            token.content: msgspec.structs.replace(token, id=self._backend.token_to_id(token.content))
            for token in spec.added_tokens
            if token.content
        }
        self.conditional = {
            text for text, token in self.added.items() if token.single_word or (token.normalized and self.normalizes)
        }
        """The added tokens that match only among certain neighbours."""
        self._flagged = frozenset(token.content for token in self.added.values() if token.special)
        size = self._fast.vocab_size if self._fast else self._reference.get_vocab_size()
        self.vocab_size: int = max([size, *(token.id + 1 for token in self.added.values())])
        self.unknown_id = self.token_id(spec.model.unk_token) if spec.model.unk_token else spec.model.unk_id

    @property
    def _reference(self) -> tokenizers.Tokenizer:
        with self._lock:
            if self._loaded_reference is None:
                try:
                    reference = tokenizers.Tokenizer.from_buffer(self._definition)
                except Exception as error:  # the library raises nothing narrower
                    raise LoadError(f"tokenizer.json cannot be read by `tokenizers`: {error}") from None
                reference.no_truncation()
                reference.no_padding()
                self._loaded_reference = reference
            return self._loaded_reference

    def require(self, param: str) -> None:
        if self._is_absent:
            raise RequestError("this model was loaded without a tokenizer. Send token ids or embeddings.", param)

    def encode(self, text: str) -> TokenIds:
        check_runs(text)
        if self._fast is not None and (VOWEL_SEPARATOR not in text or self._takes_separators):
            try:
                return np.frombuffer(self._fast.encode_batch_flat([text])[0], np.uint32)
            except ValueError:
                pass  # a byte that the vocabulary lacks, or a run too long for its regex engine
        return _encode_with(self._reference, text)

    def encode_cheaply(self, text: str) -> list[int] | TokenIds:
        """A list for a short text, where an array costs more than it saves."""
        if len(text) > _SHORT_CHARACTERS:
            return self.encode(text)
        if self._fast is not None and (VOWEL_SEPARATOR not in text or self._takes_separators):
            try:
                ids: list[int] = self._fast.encode(text).ids
                return ids
            except ValueError:
                pass
        return _list_with(self._reference, text)

    def flag_special(self, controls: ControlTokens) -> None:
        """Let `encode_guarded` stay on fastokens for these tokens. Call it before the tokenizer is shared."""
        if self._fast is not None:
            flagged = [self.added[token] for token in controls.tokens - self._flagged]
            self._fast.add_tokens([msgspec.structs.replace(token, special=True) for token in flagged])
        self._flagged |= controls.tokens

    def encode_guarded(self, text: str, controls: ControlTokens, genuine: Sequence[Occurrence]) -> TokenIds:
        """Encode with control ids for the `genuine` occurrences only. Any other spelling is ordinary text."""
        check_runs(text)
        is_exact = VOWEL_SEPARATOR not in text or self._takes_separators
        if self._fast is not None and is_exact and controls.tokens == self._flagged:
            try:
                ids = self._encode_between(self._fast, text, genuine)
            except ValueError:
                pass
            else:
                if controls.weigh_ids(ids) == sum(controls.weight(token) for _, _, token in genuine):
                    return ids
        renamed = self._renamed(controls.tokens)
        return _encode_with(renamed.tokenizer, renamed.rewrite(text, genuine))

    def _encode_between(self, fast: fastokens.Tokenizer, text: str, genuine: Sequence[Occurrence]) -> TokenIds:
        added = [self.added[token] for _, _, token in genuine]
        starts, ends = [0, *(found.end for found in genuine)], [*(found.start for found in genuine), len(text)]
        runs = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        for index, token in enumerate(added):
            if token.lstrip:
                runs[index] = runs[index].rstrip(_WHITE_SPACE)
            if token.rstrip:
                runs[index + 1] = runs[index + 1].lstrip(_WHITE_SPACE)
        flat, offsets = fast.encode_batch_flat(runs, False, True)
        joints = np.frombuffer(offsets, np.int64)[1:-1]
        return np.insert(np.frombuffer(flat, np.uint32), joints, [token.id for token in added])

    def encode_with_offsets(
        self, text: str, guard: tuple[ControlTokens, Sequence[Occurrence]] | None = None
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of `encode` or `encode_guarded`, and each one's characters. Far slower than those."""
        check_for_slow_encoder(text)
        if guard is not None:
            return self._renamed(guard[0].tokens).encode_with_offsets(text, guard[1])
        encoding = self._reference.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decoded_lengths(self, ids: Sequence[int]) -> list[int]:
        """How many characters each token adds to the decoded text."""
        stream, reference = tokenizers.decoders.DecodeStream(skip_special_tokens=False), self._reference
        return [len(stream.step(reference, token_id) or "") for token_id in ids]

    @cached_property
    def special(self) -> ControlTokens:
        """The tokens that the file flags as special."""
        return ControlTokens({text: token.id for text, token in self.added.items() if token.special}, self.vocab_size)

    @cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text when asked for special tokens."""
        bare, whole = (self._backend.encode("a", add_special_tokens=add).ids for add in (False, True))
        start = next(index for index in range(len(whole) + 1) if whole[index : index + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def decode(self, ids: list[int]) -> str:
        check_for_spelling(len(ids))
        if self._byte_table is not None:
            return self._byte_table.decode(ids)
        backend = self._reference if self._respells_added else self._backend
        text: str = backend.decode(ids, skip_special_tokens=False)
        return text

    def can_form(self, token: str) -> bool:
        """Whether the model may give an added token's id for a text that spells it only once it is normalized."""
        if not self.normalizes:
            return False
        try:
            ids = (
                self._fast.encode_ordinary(token).ids
                if self._fast
                else [it.id for it in self._reference.model.tokenize(token)]
            )
        except Exception:  # `tokenizers` raises nothing narrower
            return True
        return self.added[token].id in ids

    @cached_property
    def splits_words(self) -> bool:
        """Whether the model sees each word by itself, so that no merge can pass from one to the next."""
        return len(words(self._pre_tokenizer, " ".join(_WORDS))) == len(_WORDS)

    @cached_property
    def _takes_separators(self) -> bool:
        return splits_separators_alike(self._pre_tokenizer)

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_strings(self, ids: Sequence[int]) -> list[str | None]:
        """The vocabulary's own spellings, such as "Ġworld"."""
        check_for_spelling(len(ids))
        return list(map(self._backend.id_to_token, ids))


def _load_fast(definition: str, spec: _Spec) -> fastokens.Tokenizer | None:
    if has_unlike_regex([spec.normalizer, spec.pre_tokenizer]):
        return None
    try:
        fast = build_fast(definition)
    except ValueError:
        return None
    # It loads these, but then departs from `tokenizers`, which closes gaps in the ids and joins tokens with spaces.
    if spec.decoder is None or any(token.id >= fast.vocab_size for token in spec.added_tokens):
        return None
    fast.no_truncation()
    fast.no_padding()
    return fast


def _encode_with(tokenizer: tokenizers.Tokenizer, text: str) -> TokenIds:
    return np.array(_list_with(tokenizer, text), np.uint32)


def _list_with(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    check_for_slow_encoder(text)
    text.encode()  # a lone surrogate fails here with its own error, not with the library's TypeError
    # Unlike `encode`, the batch call releases the GIL and skips offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids
