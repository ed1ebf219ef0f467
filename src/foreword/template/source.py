"""A parsed template, and what can be told from its text alone."""

from functools import cached_property

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from foreword.errors import LoadError

MAX_TEMPLATE_CHARACTERS = 256 << 10
_LAZY_FILTERS = frozenset("batch items map reject rejectattr reverse select selectattr slice unique".split())


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for trainers. To a render it is only a scope."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.With([], [], parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


_PARSER = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])


def field_read(node: nodes.Node) -> str | None:
    """The name in `name`, `x.name`, `x["name"]` or `x.get("name")`."""
    match node:
        case nodes.Name(name=name) | nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))):
            return name
        case nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value=str(name)), *_]):
            return name
    return None


class TemplateSource:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEMPLATE_CHARACTERS:
            raise LoadError(f"The chat template is longer than {MAX_TEMPLATE_CHARACTERS:,} characters.")
        self.text = text
        try:
            self.tree = _PARSER.parse(text)
            self.nodes = list(self.tree.find_all(nodes.Node))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except (RecursionError, ValueError):
            raise LoadError("The chat template is nested too deeply, or holds a number that is too long.") from None

    @cached_property
    def literals(self) -> frozenset[str]:
        data = (node.data for node in self.nodes if isinstance(node, nodes.TemplateData))
        constants = (node.value for node in self.nodes if isinstance(node, nodes.Const))
        return frozenset(text for text in (*data, *constants) if isinstance(text, str))

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(node.name for node in self.nodes if isinstance(node, nodes.Name) and node.ctx == "load")

    @cached_property
    def free_variables(self) -> frozenset[str]:
        """The variables that the template expects from its caller: those it reads before any assignment."""
        first_use: dict[str, str] = {"loop": "store", "caller": "store", "varargs": "store", "kwargs": "store"}
        for node in self.nodes:
            if isinstance(node, nodes.Macro):
                first_use[node.name] = "store"
            elif isinstance(node, nodes.Assign):  # `set x = x | default(...)` reads first
                for name in (node.node, *node.node.find_all(nodes.Name)):
                    if isinstance(name, nodes.Name):
                        first_use.setdefault(name.name, "load")
            elif isinstance(node, nodes.Name):
                first_use.setdefault(node.name, node.ctx)
        return frozenset(name for name, use in first_use.items() if use == "load")

    @cached_property
    def assigned_fields(self) -> frozenset[str]:
        return frozenset(node.attr for node in self.nodes if isinstance(node, nodes.NSRef))

    @cached_property
    def iterators(self) -> frozenset[str]:
        """The variables that are set to the result of a filter which reading uses up."""
        return frozenset(
            node.target.name
            for node in self.nodes
            if isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name)
            if isinstance(node.node, nodes.Filter) and node.node.name in _LAZY_FILTERS
        )

    @cached_property
    def words(self) -> frozenset[str]:
        """Every key that the template could look up by name."""
        return self.literals | {node.attr for node in self.nodes if isinstance(node, nodes.Getattr)}

    @cached_property
    def roles(self) -> frozenset[str]:
        """The strings that the template compares a role with."""
        return frozenset(
            constant.value
            for node in self.nodes
            if isinstance(node, nodes.Compare) and field_read(node.expr) == "role"
            for operand in node.ops
            for constant in operand.find_all(nodes.Const)
            if isinstance(constant.value, str) and constant.value not in ("", "role")
        )
