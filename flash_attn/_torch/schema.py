"""How a `Problem` and a forced backend lie among an operator's arguments.

Saved programs hold arguments by position. So the fields of the first release come first, then the
backend, and then every later field, with its default. An append's rotary positions came later too,
and lie between the last two. An append without values passes an empty vector in their place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flash_attn._problem import Problem
from flash_attn.backends.portable_append import Update

_RELEASED = Problem._fields.index("num_splits") + 1
_RELEASED_OF_UPDATE = Update._fields.index("positions")

DEFAULTS = {name: Problem._field_defaults[name] for name in Problem._fields[_RELEASED:]}
DEFAULTS["positions"] = None

_SCHEMA_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "Tensor?",
    "int | None": "SymInt?",
    "int": "SymInt",
    "float": "float",
    "bool": "bool",
}


def flatten(problem: Sequence[Any], backend: str | None) -> tuple[Any, ...]:
    return (*problem[:_RELEASED], backend, *problem[_RELEASED:])


def unflatten(arguments: Sequence[Any]) -> tuple[Problem, str | None]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return Problem(*arguments[:_RELEASED], *arguments[_RELEASED + 1 :]), arguments[_RELEASED]


def flatten_append(
    update: Sequence[Any], problem: Sequence[Any], backend: str | None
) -> tuple[Any, ...]:
    k, v, *released, positions = update
    v = k.new_empty(0) if v is None else v
    return (k, v, *released, *problem[:_RELEASED], backend, positions, *problem[_RELEASED:])


def unflatten_append(arguments: Sequence[Any]) -> tuple[Update, Problem, str | None]:
    update, rest = list(arguments[:_RELEASED_OF_UPDATE]), list(arguments[_RELEASED_OF_UPDATE:])
    if len(rest) > _RELEASED + 1:
        update.append(rest.pop(_RELEASED + 1))
    if update[1].dim() == 1:
        update[1] = None
    return Update(*update), *unflatten(rest)


def _declarations(record: Any) -> list[str]:
    hints = (str(getattr(x, "__forward_arg__", x)) for x in record.__annotations__.values())
    return [
        f"{_SCHEMA_TYPES[hint]} {name}" + (f"={DEFAULTS[name]}" if name in DEFAULTS else "")
        for hint, name in zip(hints, record._fields, strict=True)
    ]


PROBLEM = ", ".join(_declarations(Problem))
PROBLEM_AND_BACKEND = ", ".join(flatten(_declarations(Problem), "str? backend"))
_UPDATE = [x.replace("Tensor? v", "Tensor v") for x in _declarations(Update)]
APPEND = ", ".join(flatten_append(_UPDATE, _declarations(Problem), "str? backend"))

_NAMES = " ".join(flatten(Problem._fields, "backend"))
_APPEND_NAMES = " ".join(flatten_append(Update._fields, Problem._fields, "backend"))
# Each operator's arguments.
ARGUMENTS = {
    "attention_forward": f"q k v {_NAMES}",
    "attention_forward_into": f"out q k v {_NAMES}",
    "attention_backward": f"dout dlse q k v out lse needs_dbias {_NAMES}",
    "attention_probabilities": f"q k {' '.join(Problem._fields)}",
    "append_and_attend": f"q k_cache v_cache {_APPEND_NAMES}",
    "append_and_attend_into": f"out q k_cache v_cache {_APPEND_NAMES}",
}


def by_name(operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, without the last ones if the dispatcher left them out."""
    names = ARGUMENTS[operator.name().removeprefix("flash_attn::")].split()
    return dict(zip(names, arguments, strict=False)) | dict(keywords)


def position(field: str) -> int:
    """Among what `flatten` gives."""
    index = Problem._fields.index(field)
    return index + (index >= _RELEASED)
