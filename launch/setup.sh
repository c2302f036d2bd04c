#!/usr/bin/env bash
# Install tprank, with the versions that it was tested with, into a virtual environment. Does nothing if that is done.
#
#   launch/setup.sh [--mpi system|wheel] [--extra NAME]
#
# --mpi    system: use the MPI on PATH. wheel: install MPICH from its wheel. Default: system if there is an mpirun.
# PYTHON       the interpreter, 3.11 or later (default: python3)
# TPRANK_VENV  the environment (default: .venv in the checkout)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${TPRANK_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
python=${PYTHON:-python3}
mpi=""
extras=(audio http tables)

fail() {
  echo "setup.sh: $1" >&2
  exit "${2:-1}"
}

while (($#)); do
  case "$1 ${2:-}" in
    "--mpi system" | "--mpi wheel") mpi=$2 ;;
    "--extra "?*) extras+=("$2") ;;
    *) fail "usage: launch/setup.sh [--mpi system|wheel] [--extra NAME]" 2 ;;
  esac
  shift 2
done

if [[ -z $mpi ]]; then # what was chosen before stays chosen
  mpi=$(cat "$venv/tprank-mpi" 2>/dev/null) || { command -v mpirun >/dev/null && mpi=system || mpi=wheel; }
fi
[[ $mpi == system ]] || extras+=(mpich)

stamp=$(cd "$root" && { echo "$root $mpi ${extras[*]}" && cat setup.cfg setup.py constraints.txt tprank/kernels/csrc/*; } | cksum)
if [[ $(cat "$venv/tprank-stamp" 2>/dev/null) == "$stamp" ]]; then
  exit 0
fi

if [[ ! -x $venv/bin/pip ]]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "$python is not Python 3.11 or later; name one with PYTHON=..."
  "$python" -m venv "$venv" || fail "$python can't make a virtual environment (on Debian: apt install python3-venv)"
fi

echo "setup.sh: installing tprank into $venv; the first time takes a few minutes" >&2
if [[ $mpi == system && -x $venv/bin/mpirun ]]; then # the wheel would shadow the site's library
  "$venv/bin/python" -m pip uninstall --quiet --yes mpich >&2
fi
(
  cd "$root" # pip would split a constraints path at its spaces
  IFS=,
  # In setuptools' default mode, a script beside a checkout named tprank would import that folder as the package.
  "$venv/bin/python" -m pip install --quiet --constraint constraints.txt --config-settings editable_mode=compat \
    --editable ".${extras[*]:+[${extras[*]}]}" >&2
)
echo "$mpi" >"$venv/tprank-mpi"
echo "$stamp" >"$venv/tprank-stamp"
