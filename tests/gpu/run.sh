#!/usr/bin/env bash
# Test and benchmark this machine's GPU, and write gpu-report.md. Once the packages are installed it needs no network.
#
#   tests/gpu/run.sh [ARGUMENT...]              the arguments go to pytest
#   tests/gpu/run.sh --rehearse [ARGUMENT...]   the same steps with no GPU: on the CPU, in Triton's interpreter
#
# It uses the python on PATH if that has the packages, and otherwise sets up the tests' own environment.
set -euo pipefail

report=$(realpath "${TPRANK_GPU_REPORT:-gpu-report.md}")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

if ! python -c 'import mpi4py, pytest, transformers, triton, xdist, zmq, tprank.kernels._native' 2>/dev/null; then
  export TPRANK_VENV=${TPRANK_VENV:-$PWD/.venv-tests}
  launch/setup.sh --mpi wheel --extra dev
  PATH=$(cd "$TPRANK_VENV/bin" && pwd):$PATH
fi

cores=$(env -u OMP_NUM_THREADS nproc)
rehearsal=() marks="gpu or not gpu"
if [[ ${1:-} == --rehearse ]]; then
  shift
  rehearsal=(--rehearse) marks="not gpu"
  export CUDA_VISIBLE_DEVICES="" TRITON_INTERPRET=1
elif ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "run.sh: torch sees no GPU; --rehearse runs the same steps on the CPU" >&2
  exit 2
fi

failed=()
# step TITLE COMMAND...: the command's output becomes a section of the report. A failure doesn't stop the later steps.
step() {
  local started=$SECONDS verdict=Passed
  printf '\n## %s\n\n```\n' "$1" | tee -a "$report"
  "${@:2}" 2>&1 | tee -a "$report" || { verdict=FAILED && failed+=("$1"); }
  printf '```\n\n%s in %d s.\n' "$verdict" $((SECONDS - started)) | tee -a "$report"
}

echo "# tprank's GPU report" >"$report"
step "Machine" python -m tests.gpu.machine
step "Kernels, models and servers" env OMP_NUM_THREADS=1 python -m pytest --quiet --tb=short -p no:cacheprovider \
  --numprocesses $((cores < 12 ? cores : 12)) --dist worksteal -m "$marks" \
  tests/gpu/test_{servers,triton_models,triton_kernels,torch_backend}.py "$@"
step "Speed" python -m benchmarks.gpu "${rehearsal[@]}"
if ((cores >= 8 || ${#rehearsal[@]})); then
  step "The CPU kernels on many cores" python -m benchmarks.cores "${rehearsal[@]}"
fi

printf '\n%d steps failed, of a run of %d s.\n' ${#failed[@]} $SECONDS | tee -a "$report"
echo "The report is $report"
((${#failed[@]} == 0))
