"""A request's `reasoning_effort` as the variables of a chat template, which may know only some of the levels."""

import re
from collections.abc import Callable
from typing import Any, get_args

from tprank.protocol.requests import ReasoningEffort

_LEVELS: tuple[str, ...] = get_args(ReasoningEffort)
_USUAL = ("low", "medium", "high")
_SPELLINGS = {"none": ("none", "no_think")}


def effort_variables(source: str, accepts: Callable[..., object]) -> dict[str, dict[str, Any]]:
    """For each level, the variables that ask for the nearest one that the template has; of two, the higher.

    It has the usual levels and those that its `source` names, unless it refuses them. `accepts` tries some variables.
    """
    names = {
        level: name
        for level in _LEVELS
        for name in _SPELLINGS.get(level, (level,))
        if (level in _USUAL or re.search(f"""['"]{name}['"]""", source)) and accepts(**_variables(level, name))
    }

    def nearest(wanted: str) -> str:
        levels = (level for level in reversed(names) if level != "none" or wanted == "none")
        found = min(levels, key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(wanted)), default=wanted)
        return names.get(found, found)

    return {level: _variables(level, nearest(level)) for level in _LEVELS}


def _variables(level: str, name: str) -> dict[str, Any]:
    return {"reasoning_effort": name} | dict.fromkeys(("enable_thinking", "thinking"), level != "none")
