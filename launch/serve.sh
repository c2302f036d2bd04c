#!/usr/bin/env bash
# Serve a model on MPI ranks, setting tprank up on first use. `--help` lists the options.
#
#   launch/serve.sh [MODEL] [options]        e.g.  launch/serve.sh openai-community/gpt2 -n 2
set -euo pipefail

# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec tprank serve "$@"
