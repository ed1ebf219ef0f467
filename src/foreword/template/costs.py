"""Which expressions take time in proportion to their values.

Loops and macros read the clock, but a template without them could still take thousands of slow steps in a row.
"""

from jinja2 import nodes

UNCLOCKED_STEPS = 96
"""So many of a template's costly expressions do not read the clock, which spares nearly all real templates."""
_SHORT = 64  # characters
_QUICK_FILTERS = frozenset(["length", "count", "default", "d"])
_QUICK_TESTS = frozenset("defined undefined none true false boolean string mapping iterable sequence number".split())


def is_small(node: nodes.Node) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple):
        return len(node.items) <= _SHORT and all(map(is_small, node.items))
    return isinstance(node, nodes.Const) and not (isinstance(node.value, str) and len(node.value) > _SHORT)


def has_small_arguments(node: nodes.Call) -> bool:
    return not (node.kwargs or node.dyn_args or node.dyn_kwargs) and all(map(is_small, node.args))


def is_costly(node: nodes.Node) -> bool:
    """Joining and printing are not: they read the clock by themselves when the result is large."""
    match node:
        case nodes.Compare(ops=[operand]):
            return not is_small(operand.expr)
        case nodes.Filter(name=name):
            return name not in _QUICK_FILTERS
        case nodes.Test(name=name):
            return name not in _QUICK_TESTS
        case nodes.Call(node=nodes.Getattr(attr="get" | "items") | nodes.Name(name="raise_exception")):
            return not has_small_arguments(node)
        case nodes.Getitem(arg=nodes.Add() | nodes.Sub() as position):
            return not isinstance(position.right, nodes.Const)
        case nodes.Getitem(arg=key) | nodes.Sub(right=key):
            return not isinstance(key, nodes.Const | nodes.Neg)
        case nodes.And() | nodes.Or() | nodes.Add():
            return False
    return isinstance(node, nodes.Compare | nodes.Call | nodes.BinExpr)
