"""A compiled chat template."""

import warnings
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import jinja2

from foreword.errors import LoadError, TemplateError
from foreword.template.budget import CURRENT, Budget
from foreword.template.compiler import Compiler
from foreword.template.expressions import Unsupported
from foreword.template.resuming import Memories
from foreword.template.runtime import Runtime
from foreword.template.sandbox import Sandbox
from foreword.template.source import TemplateSource
from foreword.template.tally import tallied
from foreword.template.tracing import TracingRuntime, TracingSandbox
from foreword.template.watch import watched

Render = Callable[[dict[str, Any], Memories | None], tuple[str, int]]

_BASE_SECONDS = 1.0
_SECONDS_PER_MESSAGE = 0.005  # several stock templates look over all messages for each one
_MAX_SECONDS = 20.0
_TRACING_SLOWDOWN = 4
_MAX_ERROR_CHARACTERS = 500


@cache
def _runtime(tracing: bool) -> Runtime:
    return TracingRuntime(TracingSandbox()) if tracing else Runtime(Sandbox())


class Template:
    """Renders what transformers renders. `weigh` gives the tally of a piece of the template's own text.

    `is_watched` is for a template that a request brought: see `watch.py`.
    """

    def __init__(
        self, source: TemplateSource, weigh: Callable[[str], int] = lambda _: 0, *, is_watched: bool = False
    ) -> None:
        self.source = source
        self._is_watched = is_watched
        self.globals = _runtime(False).sandbox.globals.keys()
        try:
            compiler = Compiler(source, _runtime(False).sandbox, weigh, is_watched)
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                self._code = compile(compiler.python(), "<chat template>", "exec")
        except Unsupported as error:
            node = error.args[0]
            line = node.lineno or node.body[0].lineno  # Jinja wraps `autoescape` in a scope without one
            raise LoadError(
                f"The chat template's {type(node).__name__} at line {line} is not supported: "
                "`block`, `autoescape` and assigning to `loop` cannot be used."
            ) from None
        except (SyntaxError, RecursionError, MemoryError, AssertionError, ValueError) as error:
            raise LoadError(f"The chat template cannot be compiled: {getattr(error, 'msg', error)}") from None
        self._constants = compiler.constants
        self._render = self._link(tracing=False)

    def _link(self, *, tracing: bool) -> Render:
        scope = _runtime(tracing).globals() | self._constants
        exec(self._code, scope)
        render: Render = scope["render"]
        return partial(watched, render) if self._is_watched else render

    @cached_property
    def _render_traced(self) -> Render:
        return self._link(tracing=True)

    def render(self, variables: dict[str, Any], *, traced: bool = False) -> str:
        """`variables` must hold JSON values only. The result is `Tallied`, or with `traced`, `Traced`."""
        text, tally = self.run(variables, None, traced)
        return text if traced else tallied(text, tally)

    def run(self, variables: dict[str, Any], memories: Memories | None, traced: bool = False) -> tuple[str, int]:
        """The text and its tally apart, which spares a copy. Loops resume from `memories`, and update them."""
        seconds = min(_BASE_SECONDS + _SECONDS_PER_MESSAGE * len(variables.get("messages", ())), _MAX_SECONDS)
        token = CURRENT.set(Budget(variables, seconds * _TRACING_SLOWDOWN if traced else seconds))
        try:
            return self._render_traced(variables, None) if traced else self._render(variables, memories)
        except (TemplateError, UnicodeEncodeError):
            raise
        except Exception as error:  # a template is a foreign program, and may fail in any way
            verb = "rejects" if type(error) is jinja2.TemplateError else "fails on"
            reason = str(error)[:_MAX_ERROR_CHARACTERS]
            raise TemplateError(
                f"the chat template {verb} this request: {reason}", "messages", "template_error"
            ) from None
        finally:
            CURRENT.reset(token)
