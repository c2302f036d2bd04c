"""`tprank serve`."""

from typing import Annotated

import typer

from tprank.cli.options import Options, checked_settings, server_flags
from tprank.launcher import environment
from tprank.launcher.display import Display
from tprank.settings import DEFAULT_MODEL


@server_flags(http=True)
def serve(
    options: Options, model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = DEFAULT_MODEL
) -> None:
    """Start a model's ranks and supervise them.

    Started by mpirun or srun itself, it is one rank.
    """
    settings = checked_settings(model, options)
    if settings.launcher == "external" or (settings.launcher == "auto" and environment.is_rank()):
        from tprank.rank.control_channel import Bare
        from tprank.rank.lifecycle import run_rank

        if settings.replicas > 1 or settings.hostfile or settings.launcher_args:
            raise typer.BadParameter("--replicas, --hostfile and --launcher-args need tprank to start the ranks itself")
        run_rank(settings, Bare(settings))

    from tprank.launcher.recording import recorded
    from tprank.launcher.supervisor import Supervisor

    with recorded(settings):
        status = Supervisor(settings, Display(settings.quiet, foreground=True)).run()
    raise typer.Exit(status)
