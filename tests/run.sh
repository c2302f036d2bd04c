#!/usr/bin/env bash
# Set up, then run the linters, the type checker and the tests. Arguments go to pytest.
#
# The tests have an environment of their own, because they use the MPICH wheel, which would shadow a site's MPI.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export TPRANK_VENV=${TPRANK_VENV:-$PWD/.venv-tests}
launch/setup.sh --mpi wheel --extra dev
PATH=$(cd "$TPRANK_VENV/bin" && pwd):$PATH

ruff check .
ruff format --check .
mypy
lint-imports
find .ci launch tests -type f \( -name '*.sh' -o -name '*.sbatch' -o -name run \) -exec shellcheck {} +
pytest "$@"
