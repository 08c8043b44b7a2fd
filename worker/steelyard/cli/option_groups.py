"""Lets commands take a dataclass of flags as one parameter."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

Command = Callable[..., None]


def expand_dataclass_options(
    parameter_name: str, options_class: type[Any], field_names: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that replaces `parameter_name` with one option per field of `options_class`.

    Fields outside `field_names`, if it is given, get no option and keep their defaults.
    """
    flags = {
        name: parameter
        for name, parameter in inspect.signature(options_class).parameters.items()
        if field_names is None or name in field_names
    }

    def decorate_command(command: Command) -> Command:
        parameters = [
            expanded_parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, parameter in inspect.signature(command).parameters.items()
            for expanded_parameter in (flags.values() if name == parameter_name else [parameter])
        ]

        @functools.wraps(command)
        def invoke_command(**values: Any) -> None:
            values[parameter_name] = options_class(**{name: values.pop(name) for name in flags})
            command(**values)

        invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke_command

    return decorate_command
