"""The checks of a rank's start-up that need no weights. `tprank.launcher.preflight` runs them."""

import sys
from pathlib import Path

from tprank.errors import StartupError
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.launcher.preflight import REFUSED
from tprank.models.registry import check_config

if __name__ == "__main__":
    folder, trust_remote_code = Path(sys.argv[1]), "--trust-remote-code" in sys.argv[2:]
    try:
        check_config(folder, trust_remote_code)
        load_tokenizer(folder, trust_remote_code)
    except StartupError as error:
        print(f"\n{error.message}")  # a model's own code may have left a line open
        sys.exit(REFUSED)
