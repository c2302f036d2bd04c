#!/usr/bin/env bash
# Set up, start 2 ranks, stream the answers to several requests at once, and stop.
#
#   launch/demo.sh [MODEL]
set -euo pipefail

# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec tprank demo "$@"
