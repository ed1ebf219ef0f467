"""The compiler against transformers' own Jinja environment."""

import itertools
from types import SimpleNamespace

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from foreword import LoadError, TemplateError
from foreword.template import Template, TemplateSource, budget, spans_of, trace

VARIABLES = {
    "text": " Hello, <b>wörld</b>\n\tit's me ",
    "numbers": [3, 1, 2],
    "people": [{"name": "b", "age": 2}, {"name": "a", "age": 1, "items": ["x"]}, {"name": "c"}],
    "table": {"z": 1e-05, "a": None, "get": "key", "_hidden": 1, "deep": {"list": [1.5e300, True, "é"]}},
    "tree": [{"n": 1, "kids": [{"n": 2, "kids": []}]}, {"n": 3, "kids": []}],
}


def reference(source, variables):
    try:
        return render_jinja_template([[]], chat_template=source, **variables)[0][0]
    except Exception:
        return None


def ours(source, variables, traced=False, is_watched=False):
    variables = {"messages": [], "tools": None, "documents": None, "add_generation_prompt": False, **variables}
    try:
        template = Template(TemplateSource(source), is_watched=is_watched)
        return template.render(trace(variables, ()) if traced else variables, traced=traced)
    except (LoadError, TemplateError):
        return None


RENDERS = [
    "{{ none[1:] }}{{ 'abc'[1.5:] | length }}{{ 1[:2] is defined }}{{ 'abc'[1:] }}",
    "{{ table.z }}|{{ table['a'] }}|{{ table.nope }}|{{ table['get'] }}|{{ table._hidden }}|{{ table.deep }}",
    "{{ people[1]['items'] }}{{ people[1].items() | list }}{{ people[9] }}{{ people.0.name }}{{ text[1:4] }}{{ text[-2] }}",
    "{{ '<' + (text | safe) + '>' }}|{{ '<' ~ (text | safe) }}|{{ (text | tojson | safe) + text }}|{{ text | e }}",
    "{{ namespace(a=text | safe) }}{{ {'a': text | e}.values() }}",
    "{{ 1 + 2 + 3 }}{{ numbers + [4] }}{{ 'a' * 2 }}{{ 2 ** 5 }}{{ 7 // 2 }}{{ 7 / 2 }}{{ -7 % 3 }}{{ 1 < 2 < 3 }}",
    "{{ '{0:{1}.{2}f}{0!r:>4}'.format(1.5, 6, 2) }}{{ ('<{}>' | safe).format(text) }}{{ '{z}'.format_map(table) }}{{ '%(z)5s 9%%' % table }}",
    "{{ '%s=%03d' % (text, 4) }}{{ '{0}{x:>5}'.format(text, x=1) }}{{ '%s' | format(text) }}{{ text * 2 }}",
    "{% for p in people %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.last }}{% endfor %}",
    "{% for p in people if p.age %}{{ loop.length }}{{ loop.cycle('a', 'b') }}{{ loop.changed(p.age) }}{% endfor %}",
    "{% for a in numbers %}{% for b in numbers[loop.index:] %}{{ loop.first }}{% else %}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% for n in numbers %}{% break %}{% else %}else{% endfor %}{% for n in nothing %}{% else %}none{% endfor %}",
    "{% for n in numbers %}{% if n == 1 %}{% continue %}{% endif %}{{ n }}{{ loop.last }}{% endfor %}",
    "{% set s = namespace(on=true) %}{% for n in numbers if s.on %}{% set s.on = false %}{{ n }}{{ loop.last }}{% endfor %}",
    "{% set s = namespace(on=true) %}{% macro m() %}{% set s.on = false %}{% endmacro %}{% for n in numbers if s.on %}{{ m() }}{{ loop.last }}{% endfor %}",
    "{% set s, k = namespace(on=true), 'on' %}{% for n in numbers if s[k] %}{% set s.on = false %}{{ loop.last }}{% endfor %}",
    "{% set c = cycler(1, 0) %}{% for n in numbers if c.current %}{{ c.next() }}{{ loop.last }}{% endfor %}",
    "{% set once = numbers | select %}{% for n in once %}{{ once | first }}{{ loop.last }}{% endfor %}",
    "{% for t in tree recursive %}{{ t.n }}:{{ loop.depth }}({{ loop(t.kids) }}){% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = n %}{{ x }}{% endfor %}{{ x }}{{ n }}",
    "{% for n in numbers %}{% if n == 3 %}{% set y = n %}{% endif %}[{{ y }}]{% endfor %}",
    "{% set a, (b, c) = [1, [2, 3]] %}{% with a = b, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}{{ c }}",
    "{% set s = namespace({'a': 1}, b=2) %}{% set s.a, s.c = 5, 6 %}{{ s }}{{ s['a'] }}{{ s.d is defined }}",
    "{% macro m(a, b=a ~ c, c='!') %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ m(1) }}{{ m(1, c=2) }}{{ m(c=1, a=2) }}{{ m() }}",
    "{% macro m() %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, class=2) }}{{ m(*numbers, **{'k': 1}) }}{{ m.name }}",
    "{% macro m(x) %}<{{ caller(x) }}>{% endmacro %}{% call(y) m(text) %}{{ y | upper }}{% endcall %}",
    "{% macro down(n) %}{{ n }}{% if n %}{{ down(n - 1) }}{% endif %}{% endmacro %}{{ down(3) }}{% set f = down %}{{ f(1) }}",
    "{% set v | trim | upper %} a{{ text }} {% endset %}{{ v }}{% filter replace('l', 'L') %}{{ text }}{% endfilter %}",
    "{% generation %}{% set g = 1 %}{{ text }}{% endgeneration %}[{{ g }}]",
    "{{ people | selectattr('age') | map(attribute='name') | join(', ') }}{{ people | join('-', 'name') }}",
    "{{ people | map(attribute='name') | map('upper') | sort | list }}{{ table | dictsort | first }}{{ table | items | list }}",
    "{{ text.split() }}{{ text.split(',', 1)[1].strip() }}{{ text.partition('b') }}{{ '-'.join(text.splitlines()) }}",
    "{{ text | indent(2, true) }}{{ text | center(50) }}{{ text | title }}{{ text.replace('', '.') }}{{ text | reverse }}",
    "{{ nothing is defined }}{{ none is none }}{{ 1 is boolean }}{{ table is mapping }}{{ text is iterable }}{{ 3 is odd }}",
    "{{ 'a' if false }}{{ nothing | default('d') }}{{ '' | default('e', true) }}{{ nothing | length }}{{ none | trim }}",
    "{{ table | tojson }}{{ table | tojson(indent=2) }}{{ table | tojson(indent=0) }}{{ table | tojson(true, sort_keys=true) }}",
    "{{ {1: 2, none: 1.0, 1e20: (1, 2)} | tojson }}{{ ['nan' | float] | tojson }}{{ table | tojson(separators=(',', ':')) }}",
    "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ range(3) | list }}{% set j = joiner() %}{{ j() }}{{ j() }}{{ cycler(1).next() }}",
    "  {% if true %}\n  a\r\n  {%+ endif +%}\n{# note #}\n{% raw %}{{ x }}{% endraw %}\n",
    "{% if false %}{{ 1 | no_such_filter }}{% include 'x' %}{% endif %}{{ strftime_now('%Y') | length }}",
]
FAILS = [
    "{{ 'abc'[1.5:] ~ text }}",
    "{{ table.a[1:] }}",
    "{{ nothing.a }}",
    "{{ 'a' + nothing }}",
    "{{ 'a' + 1 + 'b' }}",
    "{{ 'a' + numbers }}",
    "{{ nothing | tojson }}",
    "{{ numbers | map('string') | tojson }}",
    "{% for x in none %}{% endfor %}",
    "{% set text.a = 1 %}",
    "{{ m() }}{% macro m() %}{% endmacro %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    "{{ raise_exception('no') }}",
    "{% include 'x' %}",
    "{% break %}",
    "{% if %}",
]
# What the sandbox forbids, tried on each fast path of the compiler.
FORBIDDEN = [
    "{{ text.__class__.__mro__ }}",
    "{{ text['__class__'].mro() }}",
    "{{ table.__class__.__name__ }}",
    "{{ table['__class__']['__name__'] }}",
    "{{ (text | attr('__class__')).__name__ }}",
    "{{ '{0.__class__.__name__}'.format(text) }}",
    "{% set f = '{0.__class__.__name__}'.format %}{{ f(text) }}",
    "{{ ('{0.__class__.__name__}' | attr('format'))(text) }}",
    "{{ '{a.__class__.__name__}'.format_map({'a': 1}) }}",
    "{{ ('{a.__class__.__name__}' | safe).format_map(mapping={'a': 1}) }}",
    "{{ numbers.append(1) }}",
    "{{ numbers['append'](1) }}",
    "{{ numbers.sort() }}",
    "{{ table.pop('z') }}",
    "{{ table.update(a=1) }}",
    "{{ table['clear']() }}",
    "{{ dict.update(table, a=1) }}",
    "{{ dict.mro() }}",
    "{{ namespace().__dict__.items() }}",
    "{% set s = namespace() %}{% set s.a = 1 %}{{ s.__class__.__name__ }}",
    "{% set s = namespace() %}{% set s.__class__ = 1 %}",
    "{{ namespace(__html__=1) }}",
    "{{ namespace.__globals__.keys() }}",
    "{{ raise_exception.__globals__.keys() }}",
    "{{ cycler.__init__.__globals__.keys() }}",
    "{{ text.upper.__self__.upper() }}",
    "{{ text.upper.func() }}",
    "{{ text._spans[0] }}",
    "{{ (numbers | map('string')).gi_frame.f_globals }}",
    "{% macro m() %}{% endmacro %}{{ m._func() }}",
    "{% macro m() %}{% endmacro %}{{ m._environment.globals }}",
    "{% for n in numbers %}{{ loop._iterable[0] }}{% endfor %}",
    "{{ sandbox.filters }}",
    "{{ variables.get('text') }}",
    "{{ type(text) }}",
    "{{ get_attribute(text, 'upper') }}",
]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("source", RENDERS)
def test_renders_as_transformers(source, traced):
    expected = reference(source, VARIABLES)
    assert expected is not None
    assert ours(source, VARIABLES, traced) == ours(source, VARIABLES, traced, is_watched=True) == expected


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("source", FAILS + FORBIDDEN)
def test_fails_where_transformers_does(source, traced):
    assert reference(source, VARIABLES) is None
    assert ours(source, VARIABLES, traced) is None
    assert VARIABLES["numbers"] == [3, 1, 2]
    assert len(VARIABLES["table"]) == 5


@given(st.text(alphabet="'\"\\\n{}%#() ab", max_size=12))
def test_template_text_cannot_become_code(text):
    source = "{{ table[" + repr(text) + "] }}{{ " + repr(text) + " + text }}{% raw %}" + text + "{% endraw %}"
    assert ours(source, VARIABLES) == reference(source, VARIABLES)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["1e5", "0.00001", "null"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3) | st.integers() | st.floats(), inner)
    ),
    max_leaves=6,
)


@given(_JSON, st.sampled_from(["", "(indent=0)", "(indent=4)", "(indent='\t')", "(ensure_ascii=true)"]))
def test_tojson_equals_transformers(value, options):
    source = "{{ value | tojson" + options + " }}"
    assert ours(source, {"value": value}) == reference(source, {"value": value})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{% set a = m(n - 1) ~ m(n - 1) %}{% endif %}{% endmacro %}{{ m(60) }}",
        "{% for a in range(99999) %}{{ text * 99 }}{% endfor %}",
        "{{ text * 10 ** 12 }}",
        "{{ numbers * 10 ** 12 }}",
        "{{ 9 ** (9 ** 99) }}",
        "{% set s = namespace(v=text) %}{% for a in range(99) %}{% set s.v = s.v + s.v %}{% endfor %}",
        "{% set s = namespace(v=text) %}{% for a in range(99) %}{% set s.v = s.v ~ s.v %}{% endfor %}",
        "{% set s = namespace(v=numbers) %}{% for a in range(99) %}{% set s.v = s.v + s.v %}{% endfor %}",
        "{% set s = namespace(v=1) %}{% for a in range(99) %}{% set s.v = [s.v, s.v] %}{% endfor %}{{ s.v }}",
        "{% set s = namespace(v=3) %}{% for a in range(99) %}{% set s.v = s.v * s.v %}{% endfor %}",
        "{{ text | center(10 ** 12) }}",
        "{{ text.ljust(10 ** 12) }}",
        "{{ text | indent(10 ** 12) }}",
        "{{ numbers | tojson(indent=10 ** 12) }}",
        "{{ (text * 9999).replace('', text * 9999) }}",
        "{{ range(99999) | join(text * 9999) }}",
        "{{ [text] | map('center', 10 ** 12) | list }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '%*d' % (10 ** 12, 1) }}",
        "{{ '{:>999999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10 ** 12) }}",
        "{{ '{0:{1}{1}{1}{1}}'.format(1, 999) }}",
        "{{ '%(a)999999999999s' % {'a': 1} }}",
        "{{ ('{0.sep}' * 9999).format(joiner(text * 9999)) }}",
        "{{ [namespace(a=text * 9999)] * 9999 }}",
        "{{ [{'a': text * 9999}.values()] * 9999 }}",
        "{{ [10 ** 4000] * 99999 }}",
        "{{ ('f' * 99999) | int(base=16) > 0 }}",
        "{{ ([[0]] * 99999) | sum(start=[]) }}",
        "{{ ('a' * 999999) | trim('b' * 999999 ~ 'a') }}",
        "{{ numbers | batch(10 ** 12, 0) | list }}",
        "{{ ('a' * 999999).strip('b' * 999999 ~ 'a') }}",
        "{{ ('a' * 999999) | wordwrap(1, wrapstring='') }}",
        "{{ ('<>' * 999999) | striptags }}",
    ],
)
def test_budget_stops_a_runaway_template(source):
    with pytest.raises(TemplateError) as caught:
        Template(TemplateSource(source)).render(VARIABLES)
    assert caught.value.code == "template_budget"


@pytest.mark.parametrize(
    "source",
    [
        *(f"{{% set a = {step} %}}" * 200 for step in ("text.count('a')", "'a' in text", "text[1:]", "text is lower")),
        "{{ (text * 9) | select('in', text) | list }}",
    ],
    ids=lambda source: source[:30],
)
def test_a_template_without_a_loop_reads_the_clock(source, monkeypatch):
    seconds = itertools.count().__next__
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=seconds, thread_time=seconds))
    with pytest.raises(TemplateError, match="budget of work"):
        Template(TemplateSource(source)).render({"text": "a" * 99})


@pytest.mark.parametrize("joined", ["['<T>', text, '<T><T>'] | join", "[text, text, '<T>'] | join('<T>')"])
def test_joining_keeps_the_tally(joined):
    template = Template(TemplateSource("{{ " + joined + " }}"), lambda text: text.count("<T>"))
    assert template.run({"text": "<T>"}, None)[1] == 3


def test_output_budget_grows_with_the_request():
    text = "x" * 10_000_000
    assert len(Template(TemplateSource("{{ text }}{{ text | tojson }}")).render({"text": text})) == 20_000_002


@pytest.mark.parametrize(
    ("source", "from_request"),
    [
        ("[{{ a | trim }}]", "a,b"),
        ("{{ ('[' + a + ']').split(',')[1] }}", "b "),
        ("{{ ('[' ~ a ~ ']').replace(',', '--') }}", " ab "),
        ("{{ ['[', a, ']'] | join('.') }}", " a,b "),
        ("{{ '[{}]'.format(a) | upper }}", "A,B"),
        ("{{ ('[' + a) | tojson }}", " a,b "),
        ("{{ {'own': a} | tojson }}", "a,b"),
        ("{{ '<' + (a | safe) }}", " a,b "),
        ("{% for c in a %}{{ c }}.{% endfor %}", " a,b "),
        ("{{ {' a,b ': 'own'}.get(a) }}{{ nothing | default(a) }}", " a,b "),
    ],
)
def test_tracing_tells_the_requests_characters(source, from_request):
    text = Template(TemplateSource(source)).render({"a": trace(" a,b ", ("a",))}, traced=True)
    assert "".join(text[start:end] for start, end, _ in spans_of(text)) == from_request


@pytest.mark.parametrize(
    "search",
    [
        "{% if not ns.found and n > 2 %}{{ n }}{% set ns.found = true %}{% endif %}",
        "{% if ns.found %}{% elif n > 2 %}{% set ns.found = true %}{% else %}{{ n }}{% endif %}",
    ],
)
def test_a_search_with_a_flag_ends_once_it_is_set(search):
    start, end = "{% set ns = namespace(found=false) %}{% for n in items %}", "{% endfor %}"
    once = "{% set items = range(9) | map('int') %}" + start + search + end + "{{ items | list }}"
    assert Template(TemplateSource(once)).render({}) == jinja2.Template(once).render()
    often = "{% set items = range(SIZE) %}{% for _ in range(3000) %}" + start + search + end + end
    # Run to its end, this would take many times the budget.
    assert (
        Template(TemplateSource(often.replace("SIZE", "99999"))).render({})
        == jinja2.Template(often.replace("SIZE", "9")).render()
    )
