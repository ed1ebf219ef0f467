"""The operations that compiled templates call when an inline check does not settle the matter."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MappingProxyType
from typing import Any, NoReturn

from jinja2 import TemplateRuntimeError, Undefined
from jinja2.runtime import LoopContext, Macro
from jinja2.utils import missing

from foreword.template import growth
from foreword.template.budget import CURRENT, SMALL, check_bits, hold, metered, reserve, spend
from foreword.template.resuming import Resumed
from foreword.template.sandbox import Namespace, Sandbox, check_attribute_name
from foreword.template.tally import Tallied, tallied, tally_of


class Runtime:
    """Compiled code sees each public method as a global, so a subclass can run the same code another way."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def globals(self) -> dict[str, Any]:
        sandbox = self.sandbox
        plain = (
            type,
            str,
            dict,
            list,
            len,
            id,
            isinstance,
            slice,
            enumerate,
            Undefined,
            LoopContext,
            Macro,
            Namespace,
            Resumed,
        )
        budgeting = (metered, spend, hold, tally_of, check_attribute_name)
        return {
            "__builtins__": {},
            **{name: getattr(self, name) for name in dir(self) if not name.startswith("_")},
            **{value.__name__: value for value in (*plain, *budgeting)},
            **{f"filter_{name}": function for name, function in sandbox.filters.items()},
            **{f"test_{name}": function for name, function in sandbox.tests.items()},
            **{f"global_{name}": value for name, value in sandbox.globals.items()},
            "get_attribute": sandbox.getattr,
            "missing": missing,
            "LISTS": (list, range),
            "MAPPINGS": (dict, MappingProxyType),
        }

    def finish(self, pieces: Sequence[str], tally: int) -> str:
        size = sum(map(len, pieces))
        if size > SMALL:
            reserve(size)
        return tallied("".join(pieces), tally) if tally else "".join(pieces)

    def text(self, value: Any) -> str:
        if type(value) is Tallied:
            return value
        if len(text := str(value)) > SMALL:
            reserve(len(text))
        return text

    def concatenate(self, *values: Any) -> str:
        pieces = [value if type(value) is str else self.text(value) for value in values]
        return self.finish(pieces, sum(map(tally_of, pieces)))

    def add(self, *terms: Any) -> Any:
        tally = 0
        for term in terms:
            if type(term) is Tallied:
                tally += term._tally
            elif type(term) is not str:
                return self._add_in_turn(*terms)
        return self.finish(terms, tally)

    def _add_in_turn(self, total: Any, *terms: Any) -> Any:
        for term in terms:
            if isinstance(total, (list, tuple)) and isinstance(term, (list, tuple)):
                hold(min(total, term, key=len))  # the longer one was paid for as it grew
            total = total + term
            if isinstance(total, (str, bytes, list, tuple)):
                reserve(len(total))
        return total

    def multiply(self, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            check_bits(left.bit_length() + right.bit_length())
        elif isinstance(left, int) or isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, (str, bytes)):
                reserve(len(repeated) * times)
            elif isinstance(repeated, (list, tuple)):
                hold(repeated, max(times, 0))
        return left * right

    def power(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
            check_bits(base.bit_length() * exponent)
        return base**exponent

    def modulo(self, left: Any, right: Any) -> Any:
        if isinstance(left, (str, bytes)):
            reserve(growth.formatted(left, right))
        return left % right

    def get_item(self, value: Any, key: Any) -> Any:
        try:
            return value[key]
        except (TypeError, LookupError):
            return self.sandbox.getitem(value, key)

    def callee(self, value: Any) -> Callable[..., Any]:
        if type(value) is FunctionType:  # only ours are within reach, and they take no context
            return value
        return partial(self.sandbox.call, self.sandbox.context, value)

    def with_keywords(self, value: Any) -> Callable[[dict[str, Any]], Any]:
        return lambda keywords: self.callee(value)(**keywords)

    def namespace_of(self, attributes: dict[str, Any]) -> Namespace:
        namespace = Namespace()
        namespace.__dict__ = attributes
        return namespace

    def method(self, value: Any, name: str) -> Callable[..., Any]:
        return self.callee(self.sandbox.getattr(value, name))

    def seen(self, value: Any) -> Any:
        """Shows `watch.py` a result that took no call."""
        return value

    def clocked(self, value: Any) -> Any:
        CURRENT.get().read_clock()
        return value

    def fail(self, message: str, /, *_: Any, **__: Any) -> NoReturn:
        raise TemplateRuntimeError(message)
