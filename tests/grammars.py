"""Asks real grammar engines whether they accept a text."""

from functools import lru_cache

import llguidance
import numpy as np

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


def sample(front, grammar, random, likely):
    """Ids that the grammar allows, half of them in runs out of `likely`. None if they do not come to an end."""
    vocabulary, ids = _vocabulary(front), []
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    while len(ids) < 600 and not matcher.is_accepting():
        run = likely[(start := random.randrange(len(likely))) : start + 12]
        if not (run := run[: matcher.validate_tokens(run)]) or random.random() < 0.5:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            marks = [id for id in likely if id in allowed]
            run = [random.choice(marks if marks and random.random() < 0.7 else allowed)]
        matcher.consume_tokens(run)
        ids += run
    return ids if matcher.is_accepting() else None


def xgrammar_accepts(tag, text):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string

    return _is_grammar_accept_string(xgrammar.Grammar.from_structural_tag(tag), text)
