"""The compiler against transformers' Jinja, on generated templates and a growing conversation."""

import re

from transformers.utils.chat_template_utils import render_jinja_template

from foreword import LoadError, TemplateError
from foreword.template import LoopMemory, Template, TemplateSource, spans_of, tallied, trace
from tests.fuzz.grammar import TOKEN, generate

_WEIGHTS = {TOKEN: 1, "<|user|>": 1000}
_TOKENS = re.compile("|".join(map(re.escape, _WEIGHTS)))
_TEXTS = ["", "a", " b, a ", "é\n<a> & 'c'", TOKEN, "T>", "<"]
_CHOICES = {
    "s": _TEXTS,
    "t": _TEXTS,
    "i": [0, 1, True, 2],
    "j": [0, 1, 2],
    "on": [True, False, 0, 1],
    "xs": [[], [1, 2, 3], [True, 2, 3], ["a", TOKEN, [1.0]]],
    "free": ["x", "y", 0.0, -0.0, {"a": 1, "b": 2}, {"b": 2, "a": 1}],
    "m": [{"role": "user", "content": "outer"}, {"role": "tool", "content": TOKEN}],
    "n": [{"role": "user", "content": "", "extra": True}, {"content": "", "role": "user"}],
}


def weigh(text):
    return sum(_WEIGHTS[token] for token in _TOKENS.findall(text))


def own_weight(traced):
    """Of the tokens in which the request had no hand."""
    given = {at for start, end, _ in spans_of(traced) for at in range(start, end)}
    return sum(_WEIGHTS[it[0]] for it in _TOKENS.finditer(str.__str__(traced)) if given.isdisjoint(range(*it.span())))


def reference(source, variables):
    others = {name: value for name, value in variables.items() if name != "messages"}
    try:
        return render_jinja_template([variables["messages"]], chat_template=source, **others)[0][0]
    except Exception:
        return None


def run(template, variables, memories=None, traced=False):
    try:
        return template.run(variables, memories, traced)
    except TemplateError as error:
        if error.code == "template_budget":
            raise
        return None, 0


def as_traced(variables):
    """As for the guard, roles and the model's own tokens are not the request's."""
    traced = trace(variables, ()) | {"eos": variables["eos"]}
    pairs = zip(*([it["m"], it["n"], *it["messages"]] for it in (traced, variables)), strict=True)
    for copy, message in pairs:
        copy["role"] = message["role"]
    return traced


def turns(rng):
    """Each has the message objects of the one before, and mostly its other values."""
    variables = {name: rng.choice(values) for name, values in _CHOICES.items()}
    variables |= {"messages": [], "eos": tallied(TOKEN, weigh(TOKEN))}
    for count in (2, *rng.choices([0, 1, 1, 2], k=4)):
        new = [{"role": rng.choice(["user", "assistant"]), "content": rng.choice(_TEXTS)} for _ in range(count)]
        messages = variables["messages"] + [it | {"extra": 1} if rng.random() < 0.2 else it for it in new]
        variables = variables | {"messages": messages}
        if rng.random() < 0.4:
            name = rng.choice([*_CHOICES])
            variables[name] = rng.choice(_CHOICES[name])
        if rng.random() < 0.1:
            messages[rng.randrange(len(messages))] = {"role": "user", "content": "edited"}
        yield variables


def compare(source, conversation):
    """Says how far the template came: "explodes", "fails", "renders" or "resumes"."""
    try:
        template = Template(TemplateSource(source), weigh)
    except LoadError:
        assert reference(source, next(iter(conversation))) is None, "only Jinja compiles it"
        return "fails"
    memory, reached = None, set()
    for variables in conversation:
        try:
            text, tally = run(template, variables)
        except TemplateError:
            return "explodes"  # and Jinja would take all the memory there is
        expected = reference(source, variables)
        assert text == expected, f"{text!r} is not Jinja's {expected!r}"
        memory = LoopMemory(memory, 1 << 20)
        resumed = run(template, variables, dict.fromkeys(map(id, variables["messages"][:2]), memory))
        assert resumed == (text, tally), f"resumed, {resumed!r} is not {(text, tally)!r}"
        traced, _ = run(template, as_traced(variables), traced=True)
        assert traced == text, f"traced, {traced!r} is not {text!r}"
        if text is not None:
            assert tally <= own_weight(traced), f"{text!r} has a tally of {tally}"
            reached.add("resumes" if memory.repeated else "renders")
    watched, _ = run(Template(template.source, is_watched=True), variables)
    assert watched == text, f"watched, {watched!r} is not {text!r}"
    return max(reached, default="fails")


def check_compiler(rng):
    source = generate(rng)
    try:
        return compare(source, turns(rng))
    except AssertionError as error:
        error.add_note(source)
        raise
