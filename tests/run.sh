#!/usr/bin/env bash
# Set up, then run the linters, the type checker and the tests.
#
#   tests/run.sh                 everything
#   tests/run.sh --quick         the release suite and the tests that start few processes, for the inner loop
#   tests/run.sh ARGUMENT...     what these arguments to pytest select
#
# The tests have an environment of their own, because they use the MPICH wheel, which would shadow a site's MPI.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export TPRANK_VENV=${TPRANK_VENV:-$PWD/.venv-tests}
launch/setup.sh --mpi wheel --extra dev
PATH=$(cd "$TPRANK_VENV/bin" && pwd):$PATH

python -m compileall -q tprank tests # hundreds of processes import these, and may not be allowed to cache them
ruff check .
ruff format --check .
lint-imports
find .ci launch tests -type f \( -name '*.sh' -o -name '*.sbatch' -o -name run \) -exec shellcheck {} +

# Tests of servers spend much of their time waiting. Those that no clock affects run in those gaps, at the lowest priority.
patient=(tests/{engine,frontend,gpu,kernels,models,protocol,weights,worker} tests/test_packaging.py)
others=("${patient[@]/#/--ignore=}")
if [[ $* == --quick ]]; then
  patient=(tests/{engine,frontend,kernels,weights/test_{panels,quantised}.py,gpu/test_torch_backend.py})
  others=(tests/release)
elif (($#)); then
  mypy
  exec pytest "$@"
fi
log=$(mktemp)
trap 'rm -f "$log"' EXIT
(
  export OMP_NUM_THREADS=1
  nice -n 19 mypy && nice -n 19 pytest --timeout 2000 -p no:cacheprovider "${patient[@]}"
) >"$log" 2>&1 &
status=0
pytest "${others[@]}" || status=$?
wait $! || status=$?
cat "$log"
exit "$status"
