"""Compiles a template to one Python function, `render(variables, memories) -> (text, tally)`.

Scoping is Jinja's own: its symbol analysis names each variable and says how a scope initializes it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from jinja2 import Undefined, nodes
from jinja2.idtracking import VAR_LOAD_ALIAS, VAR_LOAD_RESOLVE, VAR_LOAD_UNDEFINED, Symbols

from foreword.protocol.requests import ROLES
from foreword.template.expressions import (
    LOOP_LOOKUPS,
    MACRO_EXTRAS,
    ExpressionCompiler,
    InlineLoop,
    Unsupported,
    names_in,
    plain_key,
    terms_of,
)
from foreword.template.loops import LoopInputs, idle_condition, is_repeatable, loop_fields, loop_inputs, nodes_in
from foreword.template.sandbox import Sandbox
from foreword.template.source import TemplateSource, field_read

Piece = str | nodes.Expr
_OFTEN = 3


def _as_piece(node: nodes.Expr) -> Piece:
    match node:
        case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
            return text
    return node


def _merged(pieces: Iterable[Piece]) -> list[Piece]:
    result: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and result and isinstance(result[-1], str):
            result[-1] += piece
        else:
            result.append(piece)
    return result


class Compiler(ExpressionCompiler):
    def __init__(self, source: TemplateSource, sandbox: Sandbox, weigh: Callable[[str], int], is_watched: bool) -> None:
        super().__init__(source, sandbox, weigh, is_watched)
        self._source = source
        self._lines: list[str] = []
        self._depth = 0
        self._out = self._tally = ""
        self._root = self.scope
        self._may_resume = not is_watched and is_repeatable(source)
        """False inside a loop, whose own progress covers what it holds."""

    def python(self) -> str:
        self.scope.analyze_node(self._source.tree)
        with self._block("def render(variables, memories):"), self._capture():
            self._initialize()
            self._body(self._source.tree.body)
            self._emit(f"return finish({self._out}, 0), {self._tally}")
        return "\n".join(self._lines)

    def _emit(self, line: str) -> None:
        self._lines.append(" " * self._depth + line)

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._emit(header)
        self._depth += 1
        start = len(self._lines)
        yield
        if len(self._lines) == start:
            self._emit("pass")
        self._depth -= 1

    @contextmanager
    def _capture(self) -> Iterator[str]:
        """Send output to a new buffer, and give the expression for its text."""
        outer = self._out, self._tally
        self._out, self._tally = self.fresh("out"), self.fresh("tally")
        self._emit(f"{self._out} = []; {self._tally} = 0")
        yield f"finish({self._out}, {self._tally})"
        self._out, self._tally = outer

    @contextmanager
    def _inner_scope(self, node: nodes.Node, *parameters: str, **branch: str) -> Iterator[None]:
        outer, self.scope = self.scope, Symbols(self.scope)
        for name in parameters:
            self.scope.declare_parameter(name)
        self.scope.analyze_node(node, **branch)
        yield
        self.scope = outer

    def _initialize(self) -> None:
        for name, variable in self.scope.refs.items():
            how, origin = self.scope.loads[variable]
            if how == VAR_LOAD_ALIAS:
                self._emit(f"{variable} = {origin}")
            elif how == VAR_LOAD_UNDEFINED:
                self._emit(f"{variable} = {self.constant(Undefined(name=name))}")
            elif how == VAR_LOAD_RESOLVE:
                default = f"global_{name}" if name in self.sandbox.globals else self.constant(Undefined(name=name))
                self._emit(f"{variable} = variables.get({name!r}, {default})")

    def _body(self, body: Sequence[nodes.Node]) -> None:
        for is_output, group in groupby(body, key=lambda node: isinstance(node, nodes.Output)):
            if is_output:
                self._output([child for node in group if isinstance(node, nodes.Output) for child in node.nodes])
            else:
                for node in group:
                    self._statement(node)

    def _statement(self, node: nodes.Node) -> None:
        match node:
            case nodes.If():
                for position, branch in enumerate([node, *node.elif_]):
                    with self._block(f"{'elif' if position else 'if'} {self.condition(branch.test)}:"):
                        self._body(branch.body)
                if node.else_:
                    with self._block("else:"):
                        self._body(node.else_)
            case nodes.For():
                self._for(node)
            case nodes.Break() | nodes.Continue():
                self._emit(type(node).__name__.lower())
            case nodes.Assign():
                self._emit(f"{self._target(node.target)} = {self.expression(node.node)}")
            case nodes.AssignBlock():
                value = self._captured_block(node)
                self._emit(f"{self._target(node.target)} = {value}")
            case nodes.FilterBlock():
                self._write_value(self._captured_block(node))
            case nodes.Macro():
                self._emit(f"{self.scope.ref(node.name)} = {self._macro(node, node.name)}")
            case nodes.CallBlock():
                self._write_value(self.call(node.call, caller=self._macro(node, None)))
            case nodes.With():
                values = [self.expression(value) for value in node.values]
                with self._inner_scope(node):
                    self._initialize()
                    for target, value in zip(node.targets, values, strict=True):
                        self._emit(f"{self._target(target)} = {value}")
                    self._body(node.body)
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends():
                self._emit("fail('a chat template cannot load another template')")
            case _:
                raise Unsupported(node)

    def _target(self, node: nodes.Node) -> str:
        if isinstance(node, nodes.Tuple):
            return f"({''.join(f'{self._target(item)}, ' for item in node.items)})"
        if not isinstance(node, nodes.NSRef):
            return self.expression(node)
        owner = self.scope.ref(node.name)
        self._emit(f"if type({owner}) is not Namespace: fail('cannot assign attribute on non-namespace object')")
        if node.attr.startswith("_"):
            self._emit(f"check_attribute_name({node.attr!r})")
        return f"{owner}.__dict__[{node.attr!r}]"

    def _captured_block(self, node: nodes.AssignBlock | nodes.FilterBlock) -> str:
        with self._inner_scope(node), self._capture() as text:
            self._initialize()
            self._body(node.body)
            return self._filtered(node.filter, text)

    def _filtered(self, node: nodes.Node | None, text: str) -> str:
        if not isinstance(node, nodes.Filter):
            return text
        return self._clocked(node, self.filter(node, self._filtered(node.node, text)))

    def _macro(self, node: nodes.Macro | nodes.CallBlock, name: str | None) -> str:
        parameters = [parameter.name for parameter in node.args]
        first_use = {name.name: name.ctx for name in reversed(names_in(node.body))}
        extras = [extra for extra in MACRO_EXTRAS if first_use.get(extra) == "load" and extra not in parameters]
        function = self.fresh("macro")
        with self._inner_scope(node, *parameters, *extras):
            variables = [self.scope.ref(parameter) for parameter in (*parameters, *extras)]
            with self._block(f"def {function}({', '.join(variables)}):"), self._capture() as result:
                self._emit("spend()")
                self._initialize()
                self._default_arguments(node)
                for extra in set(extras) - {"caller"}:
                    self._emit(f"hold({self.scope.ref(extra)})")
                self._body(node.body)
                self._emit(f"return {result}")
        takes = f"{'kwargs' in extras}, {'varargs' in extras}, {first_use.get('caller') == 'load'}"
        return f"Macro(sandbox, {function}, {name!r}, {tuple(parameters)!r}, {takes}, False)"

    def _default_arguments(self, node: nodes.Macro | nodes.CallBlock) -> None:
        # A default may read a later parameter, so every absent one is undefined before any default is evaluated.
        absent = {self.scope.ref(name.name): self.constant(Undefined(name=name.name)) for name in node.args}
        for variable, undefined in absent.items():
            self._emit(f"if {variable} is missing: {variable} = {undefined}")
        optional = list(absent)[len(absent) - len(node.defaults) :]
        for variable, default in zip(optional, node.defaults, strict=True):
            self._emit(f"if {variable} is {absent[variable]}: {variable} = {self.expression(default)}")

    def _for(self, node: nodes.For) -> None:
        if any(name.name == "loop" and name.ctx == "store" for name in names_in([node])):
            raise Unsupported(node)
        items = self.expression(node.iter)
        may_resume, self._may_resume = self._may_resume, False
        if node.recursive:
            function = self.fresh("recurse")
            with self._block(f"def {function}(items, again, depth=0):"), self._capture() as result:
                self._loop(node, "items", ", again, depth", may_resume=False)
                self._emit(f"return {result}")
            self._write_value(f"{function}({items}, {function})")
        else:
            self._loop(node, items, "", may_resume=may_resume)
        self._may_resume = may_resume

    def _loop(self, node: nodes.For, items: str, recursion: str, *, may_resume: bool) -> None:
        if node.test:
            items = f"{self._loop_filter(node, node.test)}({items})"
        is_empty = self.fresh("empty")
        if node.else_:
            self._emit(f"{is_empty} = True")
        fields = None if recursion else loop_fields(node, self._source)
        idle = None if fields is None else idle_condition(node)
        inputs = None
        if may_resume and fields is not None:
            inputs = loop_inputs(node, fields, self.scope, self._root, self.macros)
        with self._inner_scope(node, "loop", for_branch="body"):
            variable, target = self.scope.ref("loop"), self._target(node.target)
            before_round = None
            if fields is None:
                header = f"for {target}, {variable} in LoopContext(metered({items}), Undefined{recursion}):"
            elif not (fields or inputs or idle):
                header = f"for {target} in metered({items}):"
            else:
                self.loops[variable] = loop = InlineLoop(self.fresh("index"), self.fresh("items"))
                self._emit(f"{loop.items} = {items if fields.isdisjoint(LOOP_LOOKUPS) else f'list({items})'}")
                rounds, before_round = self._resume(loop, inputs) if inputs else (f"metered({loop.items})", None)
                header = f"for {loop.index}, {target} in enumerate({rounds}):"
            with self._block(header), self._prefetch(node):
                if before_round:
                    self._emit(before_round)
                self._initialize()
                if idle:  # an iterator has to be used up, as that can be seen
                    self._emit(f"if {self.condition(idle)} and type({loop.items}) in LISTS: break")
                self._body(node.body)
                if node.else_:
                    self._emit(f"{is_empty} = False")  # last, as in Jinja, where `break` skips it
            self.loops.pop(variable, None)
        if node.else_:
            with self._block(f"if {is_empty}:"), self._inner_scope(node, for_branch="else"):
                self._initialize()
                self._body(node.else_)

    def _resume(self, loop: InlineLoop, inputs: LoopInputs) -> tuple[str, str]:
        """Skip the rounds that an earlier render has made. Gives what to enumerate, and each round's first line."""
        run, memory, first, last, getter = map(self.fresh, ("run", "memory", "first", "last", "getter"))
        items, whole, indexed = loop.items, *("".join(f"{code}, " for code in codes) for codes in inputs[:2])
        self.item_getters |= dict.fromkeys(inputs.lookups, getter)
        self._emit(f"{first} = 0; {last} = -1; {getter} = get_item")
        is_known = f"memories and type({items}) is list and {items} and ({memory} := memories.get(id({items}[0])))"
        with self._block(f"if {is_known}:"):
            state = f"{items}, ({whole}), ({indexed}), {self._out}, {self._tally}"
            self._emit(f"{run} = Resumed({memory}, {self.fresh('')}, {state}, get_item)")
            self._emit(f"{first} = {run}.first; {last} = {run}.last; {getter} = {run}.item")
            self._emit(f"{self._tally} += {run}.tally")
        rounds = f"metered({items}[{first}:] if {first} else {items}), {first}"
        return rounds, f"if {loop.index} == {last}: {run}.keep({self._out}, {self._tally})"

    @contextmanager
    def _prefetch(self, node: nodes.For) -> Iterator[None]:
        """Read once the fields of the loop's item that the body reads often, such as `message.role`."""
        outer = self.prefetched
        inside = nodes_in(node.body)
        name = node.target.name if isinstance(node.target, nodes.Name) else None
        is_rebound = any(isinstance(it, nodes.Name) and it.name == name and it.ctx != "load" for it in inside)
        if name and not is_rebound and not any(isinstance(child, nodes.Macro | nodes.CallBlock) for child in inside):
            reads = (it for it in inside if isinstance(it, nodes.Getattr | nodes.Getitem))
            counts = Counter(plain_key(it) for it in reads if isinstance(it.node, nodes.Name) and it.node.name == name)
            items = {key: self.fresh("field") for key, times in counts.items() if key and times >= _OFTEN}
            variable, is_dict = self.scope.ref(name), self.fresh("is_dict")
            if items:
                with self._block(f"if {is_dict} := type({variable}) is dict:"):
                    for key, item in items.items():
                        self._emit(f"{item} = {variable}.get({key!r}, {self.absent(key)})")
            self.prefetched = outer | {(variable, key): (is_dict, item) for key, item in items.items()}
        yield
        self.prefetched = outer

    def _loop_filter(self, node: nodes.For, test: nodes.Node) -> str:
        function = self.fresh("select")
        with self._block(f"def {function}(items):"), self._inner_scope(node, for_branch="test"):
            self._initialize()
            target = self._target(node.target)
            with self._block(f"for {target} in metered(items):"):
                self._emit(f"if {self.condition(test)}: yield {target}")
        return function

    def _output(self, values: Sequence[nodes.Expr]) -> None:
        """Write sums and concatenations piece by piece, so that no text is copied before the final join."""
        pieces: list[Piece] = []
        for value in values:
            if isinstance(value, nodes.Add):
                self._write(pieces)
                pieces = []
                self._write_sum(terms_of(value))
            else:
                pieces += map(_as_piece, value.nodes if isinstance(value, nodes.Concat) else [value])
        self._write(pieces)

    def _write(self, pieces: Sequence[Piece]) -> None:
        pieces = _merged(pieces)
        self._append(pieces, [repr(p) if isinstance(p, str) else self._as_text(self.expression(p)) for p in pieces])

    def _write_value(self, code: str) -> None:
        self._emit(f"{self._out}.append({self._as_text(code)})")

    def _as_text(self, code: str) -> str:
        name = self.fresh("t")
        self._emit(f"if type({name} := {code}) is not str: {name} = text({name}); {self._tally} += tally_of({name})")
        return name

    def _write_sum(self, terms: Sequence[nodes.Expr]) -> None:
        pieces = [_as_piece(term) for term in terms]
        names = {id(piece): self.fresh("t") for piece in pieces if not isinstance(piece, str)}
        operands = [names.get(id(term)) or self.expression(term) for term in terms]
        for term in terms:
            if id(term) in names:
                self._emit(f"{names[id(term)]} = {self.expression(term)}")
        # `+` is not joining for numbers and lists, and it escapes its other side for a string marked safe.
        with self._block(f"if {' and '.join(f'type({name}) is str' for name in names.values()) or True}:"):
            pieces = _merged(pieces)
            self._append(pieces, [repr(piece) if isinstance(piece, str) else names[id(piece)] for piece in pieces])
        with self._block("else:"):
            self._write_value(f"add({', '.join(operands)})")

    def _append(self, pieces: Sequence[Piece], codes: Sequence[str]) -> None:
        if len(codes) > 1:
            self._emit(f"{self._out} += ({', '.join(codes)})")
        elif codes:
            self._emit(f"{self._out}.append({codes[0]})")
        if tally := sum(self.weigh(piece) for piece in pieces if isinstance(piece, str)):
            self._emit(f"{self._tally} += {tally}")
        # Some templates spell a control token around the role, as in '<|' + role + '|>'.
        for before, middle, after, code in zip(pieces, pieces[1:], pieces[2:], codes[1:], strict=False):
            is_role = not isinstance(middle, str) and field_read(middle) == "role"
            if is_role and (spelled := self._spelled_with_role(before, after)):
                self._emit(f"{self._tally} += {self.constant(spelled)}.get({code}, 0)")

    def _spelled_with_role(self, before: Piece, after: Piece) -> dict[str, int]:
        if not isinstance(before, str) or not isinstance(after, str):
            return {}
        apart = self.weigh(before) + self.weigh(after)
        together = {role: self.weigh(before + role + after) for role in ROLES | self._source.roles}
        return {role: tally - apart for role, tally in together.items() if tally > apart}
