#!/usr/bin/env bash
# Set up, then run the linters, the type checker and the tests.
#
#   tests/run.sh                 every test, with the cross products of families, formats and ranks thinned by rotation
#   tests/run.sh --all           the same with the whole products, for a release; other arguments may follow
#   tests/run.sh --quick         the release suite and the tests that start few processes, for the inner loop
#   tests/run.sh ARGUMENT...     what these arguments to pytest select
#
# The tests have an environment of their own, because they use the MPICH wheel, which would shadow a site's MPI.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export TPRANK_VENV=${TPRANK_VENV:-$PWD/.venv-tests}
# Python caches the bytecode of the modules that are used. pip would compile all of the packages', on one core.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=0 launch/setup.sh --mpi wheel --extra dev
PATH=$(cd "$TPRANK_VENV/bin" && pwd):$PATH

if [[ ${1:-} == --all ]]; then
  export TPRANK_TEST_ALL=1
  shift
fi

ruff check .
ruff format --check .
lint-imports
find .ci launch tests -type f \( -name '*.sh' -o -name '*.sbatch' -o -name run \) -exec shellcheck {} +

if (($#)) && [[ $* != --quick ]]; then
  mypy
  exec pytest "$@"
fi

# Four groups of tests run side by side. The more that a clock matters to a group, the higher is its priority, and the
# lower groups fill the time that it spends waiting. The last group's jobs can use every core once the others are done.
faults=(tests/{cluster,launcher})
one_process=(tests/{engine,frontend,gpu,kernels,protocol,weights} tests/test_packaging.py)
many_ranks=(tests/{models,worker})
servers=("${faults[@]}" "${one_process[@]}" "${many_ranks[@]}")
servers=("${servers[@]/#/--ignore=}")

logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT
started=()
# beside NICENESS COMMAND...: run it in the background, with Ctrl-C not ignored. Its output is printed at the end.
beside() {
  env --default-signal=INT,QUIT nice -n "$@" >"$logs/${#started[@]}" 2>&1 &
  started+=($!)
}
patient=(env OMP_NUM_THREADS=1 pytest --timeout 2000 -p no:cacheprovider)

status=0
beside 15 mypy
if [[ $* == --quick ]]; then
  beside 15 "${patient[@]}" tests/{engine,frontend,kernels,weights/test_{panels,quantised}.py,gpu/test_torch_backend.py}
  pytest tests/release || status=$?
else
  beside 5 pytest -p no:cacheprovider "${servers[@]}"
  beside 12 "${patient[@]}" "${one_process[@]}"
  beside 19 "${patient[@]}" "${many_ranks[@]}"
  pytest "${faults[@]}" || status=$?
fi
for index in "${!started[@]}"; do
  wait "${started[index]}" || status=$?
  cat "$logs/$index"
done
exit "$status"
