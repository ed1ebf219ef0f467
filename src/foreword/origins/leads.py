"""Tells from a template's source whether messages can change its generation prompt, as "/no_think" does in some."""

from collections.abc import Iterator, Sequence

from jinja2 import nodes

from foreword.template import TemplateSource

_CONVERSATION = frozenset(["messages", "tools", "documents"])
_FLAG = "add_generation_prompt"


def is_fixed(source: TemplateSource, stem: str) -> bool:
    """Whether the template ends with a block that writes `stem`, and reads nothing of the conversation after it."""
    body = source.tree.body
    start = next((at for at in reversed(range(len(body))) if _FLAG in _names(body[at])), None)
    if start is None or not isinstance(block := body[start], nodes.If):
        return False
    written = [text.strip() for node in block.body for text in _literals(node) if text.strip()]
    if not any(stem in text or stem.startswith(text) for text in written):
        return False
    is_only = sum(isinstance(node, nodes.Name) and node.name == _FLAG for node in source.nodes) == 1
    # The only block's own test decides whether there is a generation prompt, not what it is.
    read = [*block.body, *block.elif_, *block.else_] if is_only and not (block.elif_ or block.else_) else [block]
    return _changing(source).isdisjoint(name for node in (*read, *body[start + 1 :]) for name in _names(node))


def switches(source: TemplateSource) -> frozenset[str]:
    """The texts that a template looks for in others, without those that could be keys."""
    sought: list[nodes.Node] = []
    for node in source.nodes:
        match node:
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin")]):
                sought.append(node.expr)
            case nodes.Call(node=nodes.Getattr(attr="startswith" | "endswith")):
                sought += node.args
    return frozenset(text for node in sought for text in _literals(node) if text.strip() and not text.isidentifier())


def _changing(source: TemplateSource) -> set[str]:
    """Every variable that the conversation may have a hand in."""
    changing, assignments = set(_CONVERSATION), list(_assignments(source.tree.body, set()))
    changing |= {node.name for node in source.nodes if isinstance(node, nodes.NSRef)}  # these outlive a loop
    while more := {name for targets, inputs in assignments if inputs & changing for name in targets} - changing:
        changing |= more
    return changing


def _assignments(body: Sequence[nodes.Node], conditions: set[str]) -> Iterator[tuple[set[str], set[str]]]:
    """The names that each statement of the outermost scope sets, and those that it depends on."""
    for node in body:
        if isinstance(node, (nodes.Assign, nodes.AssignBlock)):
            yield _names(node.target), conditions | _names(node)
        elif isinstance(node, nodes.Macro):
            yield {node.name}, conditions | _names(node)
        elif isinstance(node, nodes.If):
            tests = conditions.union(*(_names(branch.test) for branch in (node, *node.elif_)))
            yield from _assignments([*node.body, *node.elif_, *node.else_], tests)


def _names(node: nodes.Node) -> set[str]:
    return {it.name for it in (node, *node.find_all(nodes.Node)) if isinstance(it, (nodes.Name, nodes.NSRef))}


def _literals(node: nodes.Node) -> Iterator[str]:
    for it in (node, *node.find_all(nodes.Node)):
        if isinstance(it, nodes.TemplateData):
            yield it.data
        elif isinstance(it, nodes.Const) and isinstance(it.value, str):
            yield it.value
