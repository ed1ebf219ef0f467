"""BFCL's calls, written by each template under transformers, and read back."""

import random

from tests.replies import ids_of, one_by_one, read, summary
from tests.wide import calls, corpus

pytestmark = corpus.needs_corpus


def first_miss(name, folder):
    front, rng, count = calls.load(name, folder), random.Random(0), 0
    for number, (tools, expected) in enumerate(calls.bfcl()):
        found = calls.generation(front, tools, expected) or calls.generation(front, tools, expected := expected[:1])
        if found is None:
            continue
        prompt, text = found
        ids = ids_of(front, text)
        whole = summary(read(front, prompt, [ids]))
        count += 1
        # Some templates show only the first of several calls.
        if whole[2] != expected and not (whole[2] == expected[:1] and text.count(expected[0][0]) == 1):
            return f"{text!r} gave {whole}"
        if (whole[1] or "").strip() and not number:
            print(name, "leaves", repr(whole[1][:80]))
        if number % 10 == 0:
            cut = rng.randrange(len(ids))
            assert summary(read(front, prompt, [ids[:cut], ids[cut:]], resume=True)) == whole, name
            assert summary(read(front, prompt, one_by_one(ids))) == whole, name
    return None if count > 150 else f"only {count} cases render"


def test_at_least_130_templates_round_trip(tmp_path):
    misses = {name: miss for name in calls.CALL_TEMPLATES if (miss := first_miss(name, tmp_path / name))}
    print(
        f"{len(calls.CALL_TEMPLATES) - len(misses)} of {len(calls.CALL_TEMPLATES)}", *map(str, misses.items()), sep="\n"
    )
    assert len(calls.CALL_TEMPLATES) - len(misses) >= 130
