"""Spans and masks on every corpus template."""

from foreword import RequestError
from tests.models import WEATHER, assistant, call, result, user
from tests.wide import corpus
from tests.wide.test_templates import load_with_markup

pytestmark = corpus.needs_corpus
CALLING = assistant(None, tool_calls=[call('{"z": "qcityq"}')])
REQUESTS = {
    "chat": {"messages": [user("qoneq"), assistant("qtwoq"), user("qthreeq"), assistant("qfourq")]},
    "tools": {"messages": [user("qoneq"), CALLING, result("qthreeq"), assistant("qfourq")], "tools": [WEATHER]},
}


def test_nearly_every_template_has_a_mask(tmp_path):
    masked = {kind: [] for kind in REQUESTS}
    for name in corpus.TEMPLATE_NAMES:
        front = load_with_markup(corpus.template(name), tmp_path)[0]
        for kind, request in REQUESTS.items():
            try:
                prompt = front.chat({**request, "add_generation_prompt": False})
            except RequestError:
                continue
            assert sum(span.end - span.start for span in prompt.spans) == prompt.length, name
            assert {"messages[0]", "messages[3]"} <= {span.source.partition(".")[0] for span in prompt.spans}, name
            try:
                text = front.decode(prompt.token_ids[prompt.assistant_mask])
            except RequestError:
                masked[kind].append(False)
                continue
            masked[kind].append(True)
            assert "qfourq" in text and ("qtwoq" in text or "qcityq" in text), name
            assert "qoneq" not in text and "qthreeq" not in text, name
    counts = {kind: (sum(found), len(found)) for kind, found in masked.items()}
    print(counts)
    assert all(done >= 0.95 * count for done, count in counts.values()), counts
