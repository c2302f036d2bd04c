"""How a row and the command's flags make a request."""

from dataclasses import dataclass, field
from typing import Any

from tprank.batch_job import openai_lines
from tprank.batch_job.rows import Kind, Row, derived_seed
from tprank.client import encoding
from tprank.errors import InvalidRequest
from tprank.protocol import requests

_ALIASES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_FIELDS = (requests.Generate.model_fields.keys() - {"stream", "resume"}) | _ALIASES.keys()
_ROW_KEYS = sorted(_FIELDS | {"id", "metadata"})


@dataclass(frozen=True)
class Recipe:
    flags: dict[str, Any] = field(default_factory=dict)
    raw: bool = False
    system: str | None = None

    def describe(self) -> dict[str, Any]:
        """All that shapes an answer. A timeout doesn't, so a rerun may have another."""
        given = {"seed": 0} | self.flags | {"raw": self.raw or None, "system": self.system, "timeout": None}
        return {name: value for name, value in given.items() if value is not None}

    def request(self, row: Row, has_template: bool) -> encoding.Request:
        """Raises InvalidRequest for a row that can't be sent."""
        if row.fault:
            raise row.fault
        own = openai_lines.request_fields(row, self.flags) if row.kind is Kind.OPENAI else row.fields
        for name in own:
            if name not in _FIELDS:
                advice = requests.suggestion(name.lower(), _ROW_KEYS) or '; put your own data under "metadata"'
                raise InvalidRequest(f"is not a parameter{advice}", requests.quote(name)[1:-1])
        overridden = {_ALIASES.get(name, name) for name in own}
        fields = {name: value for name, value in self.flags.items() if name not in overridden}
        fields |= {"seed": derived_seed(self.flags.get("seed", 0), row.id)} | own
        if fields.get("prompt") == "":
            raise InvalidRequest("is empty", "prompt")
        if row.kind is Kind.PLAIN and has_template and not self.raw:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        if self.system is not None:
            if "prompt" in fields:
                raise InvalidRequest("is raw text, with no place for --system; give messages instead", "prompt")
            fields["messages"] = self._with_system(fields.get("messages"))
        source: dict[str, Any] = {name: fields.pop(name) for name in ("prompt", "messages") if name in fields}
        return encoding.generation(source, fields, None)

    def _with_system(self, messages: Any) -> Any:
        """A row's own system message wins, as its parameters do."""
        match messages:
            case [{"role": role}, *_] if role != "system":
                return [{"role": "system", "content": self.system}, *messages]
        return messages
