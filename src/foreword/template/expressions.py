"""Compiles Jinja expressions to Python expressions.

Each fast path tests for an exact built-in type and does what the sandbox would do for it. Anything else is handed to
the runtime. Template text reaches the generated code only through `repr` or the table of constants.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.idtracking import Symbols

from foreword.template.costs import UNCLOCKED_STEPS, has_small_arguments, is_costly
from foreword.template.growth import SEARCHES
from foreword.template.sandbox import Sandbox
from foreword.template.source import TemplateSource
from foreword.template.tally import tallied

# Methods that change nothing and return little more than they are given.
_TEXT_METHODS = frozenset(
    ["strip", "lstrip", "rstrip", "startswith", "endswith", "split", "rsplit", "lower", "upper", "find", "count"]
)
_DICT_METHODS = frozenset(["get", "items", "keys", "values"])
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}
_CHECKED_OPERATORS = {"*": "multiply", "**": "power", "%": "modulo"}
_INLINE_TESTS = {
    "defined": "(type({}) is not Undefined)",
    "undefined": "(type({}) is Undefined)",
    "none": "({} is None)",
    "true": "({} is True)",
    "false": "({} is False)",
    "boolean": "(type({}) is type(True))",
    "string": "isinstance({}, str)",
    "mapping": "isinstance({}, MAPPINGS)",
}
LOOP_POSITIONS = {"index0": "{i}", "index": "({i} + 1)", "first": "({i} == 0)"}
LOOP_LOOKUPS = {
    "last": "({i} == len({items}) - 1)",
    "length": "len({items})",
    "revindex": "(len({items}) - {i})",
    "revindex0": "(len({items}) - {i} - 1)",
    "previtem": "({items}[{i} - 1] if {i} else {undefined})",
    "nextitem": "({items}[{i} + 1] if {i} + 1 < len({items}) else {undefined})",
}
MACRO_EXTRAS = ("caller", "kwargs", "varargs")


class Unsupported(Exception):
    """The template uses a construct that makes no sense in a chat template."""


@dataclass(frozen=True, slots=True)
class InlineLoop:
    """The variables that stand in for a `loop` object."""

    index: str
    items: str


def names_in(body: Iterable[nodes.Node]) -> list[nodes.Name]:
    return [name for node in body for name in (node, *node.find_all(nodes.Name)) if isinstance(name, nodes.Name)]


def plain_key(node: nodes.Node) -> str | None:
    """The key in `x.key` or `x["key"]`, unless a dict has an attribute of that name, which makes the two differ."""
    match node:
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str(key))) if not hasattr(dict, key):
            return key
    return None


def terms_of(node: nodes.Expr) -> list[nodes.Expr]:
    """`a + b + c` as a list."""
    terms = []
    while isinstance(node, nodes.Add):
        terms.append(node.right)
        node = node.left
    return [node, *reversed(terms)]


def _makes_namespace(node: nodes.Call) -> bool:
    is_plain = not (node.args or node.dyn_args or node.dyn_kwargs or any(it.key.startswith("_") for it in node.kwargs))
    return is_plain and isinstance(node.node, nodes.Name) and node.node.name == "namespace"


def _is_inline(method: str, node: nodes.Call) -> bool:
    """A search for a long text can take quadratic time, which the sandbox checks."""
    return method in _TEXT_METHODS | _DICT_METHODS and (method not in SEARCHES or has_small_arguments(node))


def _folded_slices(source: TemplateSource) -> set[int]:
    """The ids of the slices that Jinja works out as it compiles. A wrong one is then undefined, and not an error."""
    return {
        id(child)
        for node in source.nodes
        for child in node.iter_child_nodes()
        if isinstance(child, nodes.Getitem) and isinstance(child.arg, nodes.Slice) and not child.find(nodes.Name)
        if isinstance(node, nodes.Output | nodes.Filter | nodes.Test)
    }


class ExpressionCompiler:
    def __init__(self, source: TemplateSource, sandbox: Sandbox, weigh: Callable[[str], int], is_watched: bool) -> None:
        self.is_watched = is_watched
        self.sandbox = sandbox
        self.weigh = weigh
        self.constants: dict[str, Any] = {}
        self.scope = Symbols()
        self.loops: dict[str, InlineLoop] = {}
        self.prefetched: dict[tuple[str, str], tuple[str, str]] = {}
        """For a variable and a key: the flag that says it is a dict, and the variable that then holds the item."""
        self._numbers = count()
        self._costly_steps = count(1)
        self._folded = _folded_slices(source)
        self.namespaces = {node.name for node in source.nodes if isinstance(node, nodes.NSRef)}
        self.macros = self._directly_callable(source)
        self.item_getters: dict[int, str] = {}
        """By a node's id, the function that stands in for `get_item` there."""

    def _directly_callable(self, source: TemplateSource) -> dict[str, nodes.Macro]:
        """Each plain macro whose name is bound to nothing else."""
        macros = [node for node in source.nodes if isinstance(node, nodes.Macro)]
        bindings = Counter(node.name for node in source.nodes if isinstance(node, nodes.Name) and node.ctx != "load")
        bindings.update([*(macro.name for macro in macros), *self.sandbox.globals, *MACRO_EXTRAS])
        return {
            macro.name: macro
            for macro in macros
            if bindings[macro.name] == 1 and not any(name.name in MACRO_EXTRAS for name in names_in([macro]))
        }

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        name = self.fresh("c")
        self.constants[name] = value
        return name

    def _clocked(self, node: nodes.Node, code: str) -> str:
        return f"clocked({code})" if is_costly(node) and next(self._costly_steps) > UNCLOCKED_STEPS else code

    def expression(self, node: nodes.Node) -> str:
        return self._clocked(node, self._expression(node))

    def _expression(self, node: nodes.Node) -> str:
        match node:
            case nodes.Name():
                return self.scope.ref(node.name)
            case nodes.Getattr() | nodes.Getitem() if (key := plain_key(node)) and not self._is_special(node.node):
                return self._field(node, self.expression(node.node), key, self.absent(key))
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                tally = self.weigh(text)
                return self.constant(tallied(text, tally)) if tally else repr(text)
            case nodes.Const(value=bool() | None):
                return repr(node.value)
            case nodes.Const():
                return self.constant(node.value)
            case nodes.Getattr():
                return self._attribute(node)
            case nodes.Getitem():
                return self._item(node)
            case nodes.Call():
                return self.call(node)
            case nodes.Filter(node=nodes.Node() as value):
                return self.filter(node, self.expression(value))
            case nodes.Test():
                return self._test(node)
            case nodes.Tuple() | nodes.List() | nodes.Dict():
                return self._container(node)
            case nodes.CondExpr():
                otherwise = self.expression(node.expr2) if node.expr2 else self.constant(Undefined("no else branch"))
                return f"({self.expression(node.expr1)} if {self.condition(node.test)} else {otherwise})"
            case _:
                return self._operation(node)

    def condition(self, node: nodes.Node) -> str:
        """An expression of which only the truth matters, so None may stand for the slower Undefined."""
        match node:
            case nodes.Not():
                return f"(not {self.condition(node.node)})"
            case nodes.And() | nodes.Or():
                return f"({self.condition(node.left)} {node.operator} {self.condition(node.right)})"
            case nodes.Getattr() | nodes.Getitem() if (key := plain_key(node)) and not self._is_special(node.node):
                return self._field(node, self.expression(node.node), key, "None")
        return self.expression(node)

    def _seen(self, code: str) -> str:
        return f"seen({code})" if self.is_watched else code

    def _listed(self, items: Iterable[nodes.Node]) -> str:
        return "".join(f"{self.expression(item)}, " for item in items)

    def _operation(self, node: nodes.Node) -> str:
        match node:
            case nodes.Compare():
                rest = "".join(f" {_COMPARISONS[operand.op]} {self.expression(operand.expr)}" for operand in node.ops)
                return self._seen(f"({self.expression(node.expr)}{rest})")
            case nodes.Concat():
                return f"concatenate({self._listed(node.nodes)})"
            case nodes.Add() if not (isinstance(node.right, nodes.Const) and isinstance(node.right.value, int)):
                return f"add({self._listed(terms_of(node))})"
            case nodes.BinExpr() if node.operator in _CHECKED_OPERATORS:
                return f"{_CHECKED_OPERATORS[node.operator]}({self._listed((node.left, node.right))})"
            case nodes.BinExpr():
                return self._seen(f"({self.expression(node.left)} {node.operator} {self.expression(node.right)})")
            case nodes.UnaryExpr():
                return f"({node.operator} {self.expression(node.node)})"
        raise Unsupported(node)

    def _container(self, node: nodes.Tuple | nodes.List | nodes.Dict) -> str:
        if isinstance(node, nodes.Dict):
            pairs = (f"{self.expression(pair.key)}: {self.expression(pair.value)}" for pair in node.items)
            code = f"{{{', '.join(pairs)}}}"
        else:
            code = ("[{}]" if isinstance(node, nodes.List) else "({})").format(self._listed(node.items))
        return f"hold({code})" if node.find(nodes.Name) else code

    def _by_type(self, value: str, kind: str, fast: Callable[[str], str], slow: Callable[[str], str]) -> str:
        """Evaluate `value` once, and take the fast form if it is exactly of `kind`."""
        if self.is_watched and kind == "str":  # the slow form shows its result, and checks its work
            return slow(value)
        name = value if value.isidentifier() else self.fresh("t")
        first_use = name if name == value else f"{name} := {value}"
        return f"({fast(name)} if type({first_use}) is {kind} else {slow(name)})"

    def absent(self, key: str) -> str:
        return self.constant(Undefined(f"there is no attribute {key!r}"))

    def _is_special(self, node: nodes.Node) -> bool:
        return isinstance(node, nodes.Name) and (node.name == "loop" or node.name in self.namespaces)

    def _field(self, node: nodes.Getattr | nodes.Getitem, value: str, key: str, absent: str) -> str:
        slow = "get_attribute" if isinstance(node, nodes.Getattr) else "get_item"
        if prefetched := self.prefetched.get((value, key)):
            is_dict, item = prefetched
            return f"({item} if {is_dict} else {slow}({value}, {key!r}))"
        return self._by_type(
            value, "dict", lambda it: f"{it}.get({key!r}, {absent})", lambda it: f"{slow}({it}, {key!r})"
        )

    def _attribute(self, node: nodes.Getattr) -> str:
        value, key = self.expression(node.node), node.attr
        if loop := self.loops.get(value):
            form = LOOP_POSITIONS.get(key) or LOOP_LOOKUPS[key]
            return form.format(i=loop.index, items=loop.items, undefined=self.absent(key))
        if key.startswith("_") or not self._is_special(node.node):
            return f"get_attribute({value}, {key!r})"
        fast = f"{value}.__dict__.get({key!r}, {self.absent(key)})"
        return f"({fast} if type({value}) is Namespace else get_attribute({value}, {key!r}))"

    def _item(self, node: nodes.Getitem) -> str:
        value = self.expression(node.node)
        if isinstance(node.arg, nodes.Slice):
            ends = [self.expression(end) if end else "None" for end in (node.arg.start, node.arg.stop, node.arg.step)]
            if id(node) in self._folded:
                return f"get_item({value}, slice({', '.join(ends)}))"
            return self._seen(f"{value}[{':'.join(ends)}]")
        return f"{self.item_getters.get(id(node), 'get_item')}({value}, {self.expression(node.arg)})"

    def _arguments(self, node: nodes.Call | nodes.Filter | nodes.Test, caller: str | None = None) -> str:
        code = self._listed(node.args)
        if node.dyn_args:
            code += f"*{self.expression(node.dyn_args)}, "
        keywords = [f"{keyword.key!r}: {self.expression(keyword.value)}" for keyword in node.kwargs]
        if caller:
            keywords.append(f"'caller': {caller}")
        if keywords:
            code += f"**{{{', '.join(keywords)}}}, "
        return code + (f"**{self.expression(node.dyn_kwargs)}" if node.dyn_kwargs else "")

    def call(self, node: nodes.Call, caller: str | None = None) -> str:
        target = node.node
        if isinstance(target, nodes.Getattr) and _is_inline(target.attr, node):
            name = target.attr
            kind = "str" if name in _TEXT_METHODS else "dict"
            owner = self.expression(target.node)
            function = self._by_type(owner, kind, lambda it: f"{it}.{name}", lambda it: f"method({it}, {name!r})")
        elif not caller and _makes_namespace(node):
            items = ", ".join(f"{keyword.key!r}: {self.expression(keyword.value)}" for keyword in node.kwargs)
            maker = self.expression(target)
            return f"(namespace_of if {maker} is global_namespace else with_keywords({maker}))({{{items}}})"
        elif not caller and (arguments := self._macro_arguments(node)) is not None:
            function = self._by_type(self.expression(target), "Macro", "{}._func".format, "callee({})".format)
            return f"{function}({', '.join(arguments)})"
        else:
            function = f"callee({self.expression(target)})"
        return f"{function}({self._arguments(node, caller)})"

    def _macro_arguments(self, node: nodes.Call) -> list[str] | None:
        """Match arguments to a macro's parameters now, where that keeps the order in which they are evaluated."""
        macro = self.macros.get(node.node.name) if isinstance(node.node, nodes.Name) else None
        if macro is None or node.dyn_args or node.dyn_kwargs or len(node.args) > len(macro.args):
            return None
        rest = [parameter.name for parameter in macro.args[len(node.args) :]]
        keywords = {keyword.key: keyword.value for keyword in node.kwargs}
        if [name for name in rest if name in keywords] != [keyword.key for keyword in node.kwargs]:
            return None
        values = [*node.args, *(keywords.get(name) for name in rest)]
        return [self.expression(value) if value else "missing" for value in values]

    def filter(self, node: nodes.Filter, value: str) -> str:
        arguments = self._arguments(node)
        if node.name not in self.sandbox.filters:
            return f"fail({f'there is no filter named {node.name!r}'!r}, {value})"
        if not arguments:
            match node.name:
                case "length" | "count":
                    return f"len({value})"
                case "trim":
                    return self._by_type(value, "str", "{}.strip()".format, "filter_trim({})".format)
                case "string":
                    return self._by_type(value, "str", str, "filter_string({})".format)
        return f"filter_{node.name}({value}, {arguments})"

    def _test(self, node: nodes.Test) -> str:
        value, arguments = self.expression(node.node), self._arguments(node)
        if node.name in _INLINE_TESTS and not arguments and not isinstance(node.node, nodes.Literal):
            return _INLINE_TESTS[node.name].format(value)
        if node.name in ("iterable", "sequence") and not arguments:
            return self._by_type(value, "str", lambda _: "True", f"test_{node.name}({{}})".format)
        if node.name not in self.sandbox.tests:
            return f"fail({f'there is no test named {node.name!r}'!r}, {value})"
        return f"test_{node.name}({value}, {arguments})"
