"""Asks real grammar engines whether they accept a text."""

from functools import lru_cache

import llguidance

from tests.replies import ids_of


@lru_cache(maxsize=4)
def _vocabulary(front):
    definition = front._checkpoint.tokenizer_definition()
    return llguidance.LLTokenizer(definition, eos_token=front.eos_token_ids[0])


def llguidance_accepts(front, grammar, text):
    matcher = llguidance.LLMatcher(_vocabulary(front), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    ids = ids_of(front, text)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def xgrammar_accepts(tag, text):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string

    return _is_grammar_accept_string(xgrammar.Grammar.from_structural_tag(tag), text)
