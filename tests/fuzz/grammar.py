"""Random Jinja templates. A name suggests a type, so that most of them render; now and then the type is wrong."""

import re

TOKEN = "<T>"
# «kind» is replaced by one of that kind's forms. Those before `None` end the recursion.
# An iterator is never printed, as its text holds an address.
_FORMS = {
    "text": [
        "s", "t", "m.content", "m.role", "m['content']", "ns.s", "other.s", "'a'", "''", "' b, a '", f"'{TOKEN}'", f"' {TOKEN}a'", "'<'", "'T>'", "eos", None,
        "(«text» + «text»)", "(«text» + «text» + «text»)", "(«any» ~ «any»)", "('<|' + m.role + '|>')", "(«text» * «small»)", "(«text» if «flag» else «text»)", "(«text» if «flag»)",
        "(«any» | «to_text»)", "(«text» | «to_text»)", "(«text» | replace(«text», «any»))", "(«text» | replace('a', «text», «small»))", "(«text» | trim(«text»))", "((eos ~ «text») | trim('<'))", "((«text» ~ eos) | replace('T', «text»))", "«text».«method»", "«text».«method»",
        "«text»[«small»:]", "«text»[:«number»]", "«text»[::-1]", "(«items» | join(«text»))", "(«list» | join)", "(«messages» | join(«text», 'content'))", "«text».join(«items» | map('string'))", "«text».join([«text», «text»])",
        "('%s<%s' % («any», «any»))", f"'{{}}{TOKEN}{{:>3}}'.format(«any», «number»)", "('%s' | format(«any»))", "(«any» | default(«text», «flag»))", "(«text» or «text»)",
        "«message».content", "«message».get('role', «text»)", "«call»", "«call»", "ns['s']", "turn.next()", "turn.current", "comma()",
    ],
    "to_text": ["trim", "trim", "string", "upper", "lower", "title", "capitalize", "safe", "e", "tojson", "tojson(indent=1)", "indent(1, true)", "center(7)", "pprint", "truncate(5)", "wordwrap(3)", "striptags", "urlencode"],
    "method": ["strip()", "lstrip(' <')", "rstrip(' ')", "lower()", "replace('a', '')", "split('a')[-1]", "rsplit(None, 1)[-1]", "partition(',')[0]", "removeprefix(' ')", "ljust(4)", "title()"],
    "small": ["0", "1", "2", "(-1)"],
    "number": [
        "i", "j", "ns.i", "other.i", "«small»", "«small»", "«position»", None,
        "(«number» + «number»)", "(«number» - «small»)", "(«number» * «small»)", "(«number» % 2)", "(«number» // 2)", "((«number») ** 2)", "(-«number»)", "(«number» / 2)",
        "(«list» | length)", "(«text» | length)", "«text».find('a')", "«text».count(«text»)", "(«any» | int)", "([«number», «number»] | «pick»)",
    ],
    "pick": ["max", "min", "sum", "first", "last"],
    "position": ["loop.index0", "loop.index0", "loop.index", "loop.index", "loop.length", "loop.revindex", "loop.revindex0", "loop.depth"],
    "flag": [
        "on", "ns.on", "ns.on", "not ns.on", "other.on", "true", "false", "m.role == 'user'", "m.extra", "«edge»", None,
        "(not «flag»)", "(«flag» and «flag»)", "(«flag» or «flag»)", "(«any» is «test»)", "(«any» is not «test»)", "(«any» == «any»)", "(«number» < «number» <= «number»)", "(«number» is odd)",
        "(«text» in «text»)", "(«any» not in «list»)", "('role' in «message»)", "«text».startswith(«text»)", "«any»", "ns['on']", "ns[key]", "(ns | attr('on'))",
    ],
    "edge": ["loop.first", "loop.last", "loop.last", "loop.changed(m.role)"],
    "test": ["defined", "undefined", "none", "true", "false", "boolean", "string", "mapping", "iterable", "sequence", "number", "integer", "float", "callable", "escaped", "sameas(true)", "eq(1)"],
    "message": ["m", "m", "n", "messages[0]", "messages[-1]", "messages[«near»]", "rest[«near»]", None, "messages[«number»]", "«neighbour»", "{'role': «text», 'content': «any»}", "dict(m, role=«text»)"],
    "near": ["«position»", "«position» - 1", "i", "ns.i"],
    "neighbour": ["(loop.previtem or m)", "(loop.nextitem or m)"],
    "messages": ["messages", "messages", "messages", "messages", "rest", "messages[1:]", None, "messages[:«number»]", "messages[::-1]", "(messages + [«message»])", "(messages | selectattr('role', 'eq', 'user') | list)"],
    "list": [
        "xs", "ns.xs", "[]", "[1, 'a']", f"['{TOKEN}', s]", None,
        "[«any», «any»]", "(«list» + «list»)", "(«list» + [«text»])", "(«list» * «small»)", "«list»[«small»:]", "(«items» | list)", "«text».split()", "«text».split('a')", "(«message» | dictsort)", "«messages»",
    ],
    "items": [
        "«list»", "«list»", "range(3)", "it", None,
        "«text»", "(«any», «any»)", "(«items» | map('string'))", "(«items» | select)", "(«items» | reject('string'))", "(«list» | reverse)", "(«messages» | map(attribute='content'))",
        "«message».items()", "«message».values()", "(«message» | items)", "(«items» | batch(2))", "(«items» | map('string') | unique)", "(«items» | map('string') | sort)",
    ],
    "any": ["«text»", "«text»", "«number»", "«flag»", "«list»", "«message»", "none", "nothing", "free", "1.5", None, "«list»[«number»]", "«message»[«text»]", "(«items» | first)", "«space».xs", "(«any» and «any»)"],
    "space": ["ns", "ns", "other", "box[0]"],
    "namespace": ["namespace(s=«text», i=«number», on=«flag», xs=«list»)", "namespace({'s': «text», 'i': 0}, on=false, xs=[])", "ns"],
    "call": ["f()", "f(«text»)", "f(«text», «number»)", "f(i=«number»)", "f(i=«number», s=«text»)", "f(*[«text»])", "g(«message»)", "g(m)", "g(**{'m': «message»})"],
    "assignment": [
        "s = «text»", "t = «text»", "i = «number»", "j = «number»", "on = «flag»", "xs = «list»", "n = «message»", "m = «message»", "rest = «messages»", "it = «items»", "s, i = «text», «number»", "other = «namespace»",
        "ns.s = «text»", "ns.s = ns.s ~ «text»", "ns.i = ns.i + 1", "ns.i = «number»", "ns.on = «flag»", "ns.on = not ns.on", "ns.xs = ns.xs + [«any»]", "other.i = other.i + 1", "other.on = «flag»", "other.s = «text»",
    ],
    "statement": [
        "{{ «text» }}", "{{ «text» }}", "{{ «any» }}", "{{- «any» -}}", "{{ m.role }}{{ m.content }}{{ m.role }}{{ m['role'] }}", "{% set «assignment» %}", "{% set «assignment» %}", "{% set «assignment» %}",
        "a", " \n ", TOKEN, "<|{{ m.role }}|>", "{{ «space» }}", "«jump»", None,
        "{% if «flag» %}«body»{% endif %}", "{% if «flag» %}«body»{% elif «flag» %}«body»{% else %}«body»{% endif %}", "«loop»", "«loop»", "«loop»",
        "{% set «name» %}«apart»{% endset %}", "{% set «name» | «to_text» %}«apart»{% endset %}", "{% filter «to_text» %}«apart»{% endfilter %}", "{% with s = «text», i = «number» %}«body»{% endwith %}",
        "{% generation %}«apart»{% endgeneration %}", "{% call(t) wrap(«text») %}«apart»{% endcall %}", "«macro»",
    ],
    "name": ["s", "t", "ns.s"],
    "jump": ["{% if «flag» %}{% break %}{% endif %}", "{% if «flag» %}{% continue %}{% endif %}"],
    "macro": [
        "{% macro free() %}«apart»{% endmacro %}{% set t = free() %}", "{% macro h(t=s) %}«apart»{{ varargs }}{{ kwargs }}{% endmacro %}{{ h(«any», «any», k=«any») }}",
        "{% macro r(j) %}«apart»{{ r(j - 1) if j > 0 }}{% endmacro %}{{ r(2) }}",
    ],
    "loop": [
        "«chat»", "«chat»", "«chat»", "{% for m in «messages» if «selection» %}«round»{% endfor %}", "{% for t in «items» %}«round»{% endfor %}", "{% for t in «items» if «selection» %}«round»{% else %}«apart»{% endfor %}",
        "{% for t, s in «message».items() %}«round»{% endfor %}", "{% for t in [«list», «text»] recursive %}«round»{{ loop(t) if t is sequence and t is not string }}{% endfor %}",
        "{% for «searched» %}«search»{% endfor %}", "{% for «searched» %}«search»{% endfor %}",
    ],
    "chat": ["{% for m in «messages» %}«round»{% endfor %}"],
    "selection": ["«flag»"],
    "searched": ["m in «messages»", "t in «items»", "t in it", "m in messages if «selection»"],
    "search": [
        "{% if «sought» and «flag» %}«round»«found»{% endif %}", "{% if «sought» %}«round»«found»{% endif %}", "{% if «sought» or «flag» %}«round»«found»{% endif %}",
        "{% if «sought» %}{% elif «flag» %}«found»{% else %}«round»{% endif %}", "{% if «sought» %}«found»{% else %}«round»{% endif %}",
    ],
    "sought": ["ns.on", "not ns.on", "not other.on", "m.extra", "not n.extra"],
    "found": ["{% set ns.on = not ns.on %}", "{% set ns.on = «flag» %}", "{% set other.on = true %}"],
    "body": ["«statement»", "«statement»«statement»", "«statement»«statement»«statement»"],
    "round": ["«body»"],
    "apart": ["«body»"],
    "template": [
        "{% set ns = namespace(s='', i=0, on=on, xs=[]) %}{% set other = namespace(s=s, i=0, on=false, xs=xs) %}{% set box = [ns] %}{% set key = 'on' %}"
        "{% set rest = messages[1:] %}{% set it = xs | map('string') %}{% set turn = cycler('a', 'b', 'c') %}{% set comma = joiner() %}"
        "{% macro wrap(s) %}[{{ caller(s) }}]{% endmacro %}{% macro f(s='d', i=j) %}«leaf»{% endmacro %}{% macro g(m) %}«leaf»{% endmacro %}"
        "«body»«loop»«statement»{{ ns }}{{ other.i }}{{ s }}{{ it | list }}"
    ],
    "leaf": ["{{ s }}{{ i }}", "{{ m.content }}{{ t }}", f"{TOKEN}{{{{ m.role }}}}", "{% set ns.on = not ns.on %}", "{% set ns.i = ns.i + 1 %}{{ ns.i }}", "{{ messages | length }}", "{% for m in messages %}{{ m.content }}{{ i }}{% endfor %}"],
}  # fmt: skip
_OUTSIDE_A_LOOP = {"position": "small", "edge": "small", "neighbour": "message", "jump": "statement"}
_IN_LOOP = {"round": True, "search": True, "apart": False, "selection": False}
_HOLE = re.compile(r"«(\w+)»")


def generate(rng, kind="template", depth=3, in_loop=False):
    in_loop = _IN_LOOP.get(kind, in_loop)
    if not in_loop:
        kind = _OUTSIDE_A_LOOP.get(kind, kind)
    if kind in ("text", "number", "list", "message") and rng.random() < 0.01:
        kind = "any"
    forms = _FORMS[kind]
    if None in forms and (depth <= 0 or rng.random() < 0.4):
        forms = forms[: forms.index(None)]
    depth -= None in _FORMS[kind]
    form = rng.choice([it for it in forms if it is not None])
    return _HOLE.sub(lambda hole: generate(rng, hole[1], depth, in_loop), form)
