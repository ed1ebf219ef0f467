"""The Jinja environment of transformers, with a budget. Whatever is off the compiled fast path runs through it."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foreword.template import growth
from foreword.template.budget import CURRENT, SMALL, check_bits, check_work, hold, metered, reserve, spend
from foreword.template.formatting import format_text
from foreword.template.tally import Tallied, tallied, tally_of
from foreword.template.tojson import tojson

# These build nothing new, or keep to the budget by themselves.
_UNMETERED_FILTERS = frozenset(["tojson", "trim", "default", "d", "length", "count", "first", "last", "items"])
_LOOPING_FILTERS = frozenset(["select", "reject", "selectattr", "rejectattr", "map", "unique", "min", "max"])
_TEXTS = frozenset([str, Tallied])


class Namespace:
    """What `namespace()` returns. Compiled code reads and writes its `__dict__` directly."""

    def __repr__(self) -> str:
        spend()
        return f"<Namespace {hold(self.__dict__)!r}>"  # a list may hold it many times over


def check_attribute_name(name: Any) -> None:
    if isinstance(name, str) and name.startswith("_"):
        raise SecurityError(f"a namespace attribute cannot start with an underscore: {name!r}")


def namespace(*args: Any, **kwargs: Any) -> Namespace:
    result = Namespace()
    result.__dict__.update(*args, **kwargs)
    for name in result.__dict__:
        check_attribute_name(name)
    return result


class _DictMaker:
    """Stands for `dict`, whose other class attributes would let a template change any mapping."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return hold(dict(*args, **kwargs))

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        result = dict.fromkeys(keys, value)
        hold(value, len(result))
        return result


def _raise_exception(message: Any) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    CURRENT.get().dates_read += 1
    reserve(growth.CHARACTERS_PER_DATE_CHARACTER * len(format))
    return datetime.now().strftime(format)


def _trim(value: Any, chars: Any = None) -> Any:
    text = value if isinstance(value, str) else str(value)
    if chars:
        check_work(growth.searched(text, chars))
    return _after_strip(value, text.strip(chars), chars)


def _after_strip(value: Any, stripped: Any, chars: Any = None) -> Any:
    # No tallied token starts or ends with white space, so stripping that leaves them whole.
    if type(value) is Tallied and (chars is None or chars.isspace()):
        return tallied(stripped, value._tally)
    return stripped


def _joined(separator: str, texts: list[str]) -> str:
    """Templates that collect a prompt's parts in a list keep their tally."""
    gaps = max(len(texts) - 1, 0)
    spend()
    reserve(sum(map(len, texts)) + gaps * len(separator))
    return tallied(separator.join(texts), sum(map(tally_of, texts)) + gaps * tally_of(separator))


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__()
        del self.globals["lipsum"]  # random text of any length
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictMaker(), namespace=namespace
        )
        # Filters read only the environment from a context, so one serves every render.
        self.context = Context(self, {}, None, {})
        self.filters = {name: self._filter(name, self._bound(function)) for name, function in self.filters.items()}
        self.filters.update(tojson=self._filter("tojson", tojson), trim=self._filter("trim", _trim))
        self.tests = {name: self._bound(function) for name, function in self.tests.items()}

    def _bound(self, function: Any) -> Any:
        wanted = getattr(function, "jinja_pass_arg", None)
        if wanted is None:
            return function
        first = {"context": self.context, "eval_context": self.context.eval_ctx, "environment": self}[wanted.name]
        return partial(function, first)

    def _filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if name in _UNMETERED_FILTERS:
            return function
        bound, work = growth.FILTERS.get(name), growth.FILTER_WORK.get(name)

        def budgeted(value: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(value) in (str, list) and len(value) > SMALL:
                reserve(len(value))  # a large one may be slow, whatever the size of the result
            if work:
                value = list(value) if name == "sum" else value
                check_work(work(value, *args, **kwargs))
            if bound:
                reserve(bound(value, *args, **kwargs))
            return _charged(function(value, *args, **kwargs))

        def joining(value: Any, d: Any = "", attribute: Any = None) -> Any:
            items = list(value)
            if attribute is None and type(d) in _TEXTS and _TEXTS.issuperset(map(type, items)):
                return _joined(d, items)
            return budgeted(items, d, attribute)

        def replacing(value: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Templates that escape text mostly find nothing, and the text then keeps its tally.
            is_plain = type(value) in _TEXTS and len(args) == 2 and type(args[0]) is str and not kwargs
            return value if is_plain and args[0] not in value else budgeted(value, *args, **kwargs)

        def looping(value: Any, /, *args: Any, **kwargs: Any) -> Any:
            return budgeted(metered(value) if value else value, *args, **kwargs)

        if name in _LOOPING_FILTERS:
            return looping
        return {"replace": replacing, "join": joining}.get(name, budgeted)

    def wrap_str_format(self, value: Any) -> Callable[..., Any] | None:
        """Jinja passes every attribute that a template reads through here, before its own safety check."""
        if not isinstance(value, (BuiltinMethodType, MethodType)):
            return None
        owner, name = value.__self__, value.__name__
        if not isinstance(owner, (str, bytes, int)) or name.startswith("_"):
            return None

        def method(*args: Any, **kwargs: Any) -> Any:
            if name == "join" and args:
                args = (list(args[0]), *args[1:])
            return self.call_method(owner, name, *args, **kwargs)

        return method

    def call_method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if bound := growth.METHODS.get(name):
            reserve(bound(owner, *args, **kwargs))
        if name in growth.SEARCHES:
            check_work(growth.searched(owner, *args, *kwargs.values()))
        if name == "format":
            return _charged(format_text(self, owner, args, kwargs))
        if name == "format_map":
            if len(args) != 1 or kwargs:
                raise TypeError("format_map() takes exactly one argument")
            return _charged(format_text(self, owner, (), args[0]))
        result = getattr(owner, name)(*args, **kwargs)
        if name in ("strip", "lstrip", "rstrip"):
            return _after_strip(owner, result, *args)
        return _charged(result)


def _charged(result: Any) -> Any:
    spend()
    if isinstance(result, (str, bytes, list)):
        reserve(len(result))
    elif type(result) is int:
        check_bits(result.bit_length())
    return result
