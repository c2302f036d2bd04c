# shellcheck shell=bash
# Sourced by the launch scripts: puts a tprank on PATH, and sets one up first if there is none.

launch=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if ! command -v tprank >/dev/null; then
  "$launch/setup.sh"
  PATH=$(cd "${TPRANK_VENV:-$launch/../.venv}/bin" && pwd):$PATH
fi
