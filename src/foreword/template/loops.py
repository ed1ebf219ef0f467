"""What can be told of a loop from its text: what it needs of `loop`, when it is done, and what it depends on."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from jinja2 import nodes
from jinja2.idtracking import Symbols

from foreword.template.expressions import LOOP_LOOKUPS, LOOP_POSITIONS, names_in
from foreword.template.source import TemplateSource, field_read

_READS_THE_LENGTH = frozenset(["length", "revindex", "revindex0"])
_PLAIN_FILTERS = frozenset(["length", "count", "default", "d"])  # others can look into a namespace, or print one


class LoopInputs(NamedTuple):
    """Each is a Python expression."""

    whole: list[str]
    indexed: list[str]
    """Variables that occur only as `name[key]`."""
    lookups: set[int]
    """The ids of those nodes."""


def nodes_in(body: Iterable[nodes.Node]) -> list[nodes.Node]:
    return [child for node in body for child in (node, *node.find_all(nodes.Node))]


def loop_fields(node: nodes.For, source: TemplateSource) -> set[str] | None:
    """The fields of `loop` that the body reads, or None if it needs a real loop object."""
    inside = nodes_in(node.body)
    reads = [n.attr for n in inside if isinstance(n, nodes.Getattr) and isinstance(n.node, nodes.Name)
             and n.node.name == "loop"]  # fmt: skip
    uses = sum(isinstance(child, nodes.Name) and child.name == "loop" for child in inside)
    fields = set(reads)
    if uses != len(reads) or not fields <= LOOP_POSITIONS.keys() | LOOP_LOOKUPS.keys():
        return None
    if fields.isdisjoint(LOOP_LOOKUPS):
        return fields
    # Looking ahead lists the items first, which shows if the loop can stop early or change what it selects.
    if any(isinstance(child, nodes.Break) for child in inside):
        return None
    selecting = nodes_in([node.test] if node.test else [])
    if any(name.name in source.iterators for name in names_in([node.iter, *selecting[:1]])):
        return None
    return None if any(_may_change(child, source) for child in selecting) else fields


def _may_change(node: nodes.Node, source: TemplateSource) -> bool:
    """Whether this part of an expression may read something that has a state."""
    match node:
        case nodes.Getitem(arg=key) if not isinstance(key, nodes.Const | nodes.Slice):
            return True
        case nodes.Getattr() | nodes.Getitem():
            return field_read(node) in source.assigned_fields or "cycler" in source.variables
        case nodes.Filter(name=name):
            return name not in _PLAIN_FILTERS
    return isinstance(node, nodes.Call | nodes.Concat | nodes.Mod)


def idle_condition(loop: nodes.For) -> nodes.Node | None:
    """A test of a flag, under which this round and so all later ones do nothing.

    Jinja has no `break` by default, so templates search with a flag. Inside another loop, that takes quadratic time.
    """
    if len(loop.body) != 1 or loop.else_ or not isinstance(loop.target, nodes.Name):
        return None
    test: nodes.Node
    idle: nodes.Node
    match loop.body[0]:
        case nodes.If(body=[]) as branch:
            test = idle = branch.test
        case nodes.If(elif_=[], else_=[]) as branch:
            test = branch.test
            while isinstance(test, nodes.And):
                test = test.left
            idle = nodes.Not(test)
        case _:
            return None
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in ("loop", loop.target.name):
            return idle
    return None


def is_repeatable(source: TemplateSource) -> bool:
    """False if equal values may give different text: by chance, or by a test of identity."""
    return not {"random", "sameas"} & source.literals and not any(
        (isinstance(node, nodes.Filter) and node.name == "random")
        or (isinstance(node, nodes.Test) and node.name == "sameas" and not _is_singleton(node.args))
        for node in source.nodes
    )


def _is_singleton(arguments: list[nodes.Expr]) -> bool:
    return len(arguments) == 1 and isinstance(it := arguments[0], nodes.Const) and isinstance(it.value, bool | None)


def loop_inputs(
    loop: nodes.For, fields: Set[str], scope: Symbols, root: Symbols, macros: dict[str, nodes.Macro]
) -> LoopInputs | None:
    """`macros` are those whose name is bound to nothing else. None if the loop's rounds depend on its length."""
    if loop.else_ or loop.test or not fields.isdisjoint(_READS_THE_LENGTH):
        return None
    lookups = {
        id(node.node): node
        for statement in loop.body
        for node in statement.find_all(nodes.Getitem)
        if isinstance(node.node, nodes.Name) and not isinstance(node.arg, nodes.Slice) and not _is_key(node.arg)
    }
    whole: dict[str, None] = {}
    indexed: dict[str, list[int]] = {}
    own = {"loop", *(name.name for name in names_in([loop.target]))}
    pending: list[tuple[list[nodes.Node], Symbols, Set[str]]] = [(loop.body, scope, own)]
    while pending:
        body, symbols, shadowed = pending.pop()
        assigned = [it for statement in body for it in statement.find_all(nodes.NSRef)]
        uses: list[nodes.Name | nodes.NSRef] = [*names_in(body), *assigned]
        for node in uses:
            if node.name in shadowed:
                continue
            variable = symbols.find_ref(node.name)
            code = variable or f"variables.get({node.name!r}, missing)"
            if variable and node.name in macros and variable == root.find_ref(node.name):
                # It is made anew by each render, so what it reads stands for it. Until then, the name is the caller's.
                if (code := f"(None if type({variable}) is Macro else [{variable}])") not in whole:
                    macro = macros[node.name]
                    pending.append(([*macro.defaults, *macro.body], root, {it.name for it in macro.args}))
            elif variable and id(node) in lookups:
                indexed.setdefault(variable, []).append(id(lookups[id(node)]))
                continue
            whole[code] = None
    indexed = {variable: places for variable, places in indexed.items() if variable not in whole}
    return LoopInputs([*whole], [*indexed], {place for places in indexed.values() for place in places})


def _is_key(node: nodes.Expr) -> bool:
    return isinstance(node, nodes.Const) and isinstance(node.value, str)
