"""The supervisor behind `tprank.serve`. Arguments: the settings as JSON, the caller's pid, and a folder to remove."""

import gc
import os
import shutil
import signal
import sys

from tprank.errors import StartupError
from tprank.launcher import messages
from tprank.launcher.deployment import recorded
from tprank.launcher.display import Display
from tprank.launcher.supervisor import Supervisor
from tprank.settings import Settings

settings, parent, scratch = Settings.model_validate_json(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
try:
    with recorded(settings):
        supervisor = Supervisor(
            settings,
            Display(settings.quiet, private=bool(scratch)),
            on_ready=lambda path: messages.emit("ready", path=str(path)),
            should_stop=lambda: os.getppid() != parent,  # a pipe would be held open by the caller's forked children
        )
        status = supervisor.run()
except StartupError as error:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the caller sends it as soon as it has read the cause
    messages.emit("failed", cause=str(error))
    status = 1
finally:
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
gc.freeze()  # the caller waits for this process, which need not collect its modules
sys.exit(status)
