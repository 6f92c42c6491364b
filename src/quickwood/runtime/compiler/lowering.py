"""Registers operations that are written as LLVM instructions."""

from collections.abc import Callable
from typing import Any, TypeAlias

from numba.core import types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

# The result's type and a function (context, builder, *values) that emits the instructions.
Lowering: TypeAlias = tuple[Any, Callable[..., Any]] | None
Rule: TypeAlias = Callable[..., Lowering]


def native(
    function: Callable[..., Any], *patterns: Any, prepare: Callable[[Any], Any] | None = None
) -> Callable[[Rule], Rule]:
    """Implement `function` in kernels by a rule that maps argument types to a `Lowering`.

    An operator gives `patterns`, the classes of the argument types that the rule is for.
    `prepare` maps each argument type to the one that the rule receives.
    """

    def register(rule: Rule) -> Rule:
        class Template(AbstractTemplate):
            key = function
            prefer_literal = not patterns and prepare is None

            def generic(self, given: tuple[Any, ...], keywords: Any) -> Any:
                if keywords or not all(map(isinstance, given, patterns)):
                    return None
                given = tuple(map(prepare, given)) if prepare else given
                lowering = rule(*given)
                return lowering and signature(lowering[0], *given)

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            lowering = rule(*call.args)
            assert lowering is not None
            result = lowering[1](context, builder, *values)
            return context.get_dummy_value() if result is None else result

        infer_global(function, types.Function(Template))
        lower_builtin(function, *(patterns or [types.VarArg(types.Any)]))(lower)
        return rule

    return register
