"""A command's `--help`: its options in groups, and then its examples."""

from typing import Any

from typer.core import TyperCommand, TyperOption

_ARGUMENTS, _UNGROUPED = "Arguments", "Options"


class GroupedCommand(TyperCommand):
    """A command that lists each option under its `rich_help_panel`, which typer's plain help ignores.

    Its epilog holds examples, one a line.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {_ARGUMENTS: [], _UNGROUPED: []}
        for parameter in self.get_params(ctx):
            title = (parameter.rich_help_panel or _UNGROUPED) if isinstance(parameter, TyperOption) else _ARGUMENTS
            if record := parameter.get_help_record(ctx):
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():
                formatter.write(f"  {line}\n")  # never wrapped, so that it can be pasted
