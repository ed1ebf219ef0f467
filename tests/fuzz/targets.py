"""Each target draws one case from a `random.Random`, checks it, and says in a word how far the case came."""

from tests.fuzz import chats, replies, templates, wire

TARGETS = {
    "compiler": templates.check_compiler,
    "normalizer": chats.check_normalizer,
    "guard": chats.check_guard,
    "parser": replies.check_parser,
    "state": replies.check_state,
    "histories": wire.check_histories,
    "reader": wire.check_reader,
}
