"""What a Python function says of itself: its docstring, and its parameters' type hints."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ArgsKwargs

from bridge.legs.tools import ToolError
from bridge.tools.importing import Function
from bridge.tools.results import brief


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}


class Hints:
    """The parameters that a model may fill, as a JSON Schema and as the way to Python values.

    One that has a default, and no hint that JSON can express, keeps that default. Without a
    default it is a `ValueError`.
    """

    def __init__(self, function: Function, private_argument: str | None) -> None:
        original, fixed = _unwrapped(function.call)
        parameters = []
        for name, parameter in function.signature.parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not is_named or name == "call" or name in fixed:
                continue
            if name == private_argument and parameter.annotation is parameter.empty:
                continue
            try:
                parameters.append(_with_usable_hint(parameter, original))
            except ValueError as error:
                if parameter.default is parameter.empty:
                    fix = "mend that, or give the tool its parameters"
                    raise ValueError(f"does not fit a schema: {name} {error}; {fix}") from None
        self._names = {parameter.name for parameter in parameters}
        self._adapter = _adapter(parameters)
        self.schema = _schema([each for each in parameters if each.name != private_argument])

    def convert(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `ToolError`. It runs the user's validators, so it belongs where the tool runs."""
        hinted = {name: value for name, value in arguments.items() if name in self._names}
        try:
            return {**arguments, **self._adapter.validate_python(ArgsKwargs((), hinted))}
        except ValidationError as error:
            mistakes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError(brief("; ".join(mistakes))) from None


def docstring_of(function: Function) -> str:
    return inspect.cleandoc(_unwrapped(function.call)[0].__doc__ or "")


def _unwrapped(function: Callable[..., Any]) -> tuple[Any, set[str]]:
    """What is beneath its decorators and partials, and the names that those partials fill."""
    function = inspect.unwrap(function)
    if not isinstance(function, partial):
        return function, set()
    original, fixed = _unwrapped(function.func)
    return original, fixed | function.keywords.keys()


def _with_usable_hint(parameter: inspect.Parameter, original: Any) -> inspect.Parameter:
    """Resolves this hint alone, as the others may name what only a type checker imports."""
    if parameter.annotation is parameter.empty:
        raise ValueError("has no type hint")
    scope = getattr(original, "__globals__", None) or vars(inspect.getmodule(original) or object)
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        hint = get_type_hints(holder, dict(scope), include_extras=True)["hint"]
        usable = parameter.replace(annotation=hint, kind=parameter.KEYWORD_ONLY)
        _schema([usable])
    except NameError as error:
        raise ValueError(f"has a hint with {error.name}, which is not imported") from None
    except Exception:
        raise ValueError("has a type hint that JSON cannot express") from None
    return usable


def _adapter(parameters: list[inspect.Parameter]) -> TypeAdapter[dict[str, Any]]:
    """pydantic validates a function's arguments by calling it, so it is given a stand-in."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return TypeAdapter(collect)  # type: ignore[arg-type]


def _schema(parameters: list[inspect.Parameter]) -> dict[str, Any]:
    schema = _adapter(parameters).json_schema(schema_generator=_Generator)
    schema.pop("additionalProperties", None)  # undeclared names are refused all the same
    return schema
