#!/usr/bin/env bash
# The service as a Slurm job, with a rank a task. Set up first, on a login node: launch/setup.sh
#
#   sbatch [sbatch's options] launch/serve.sbatch MODEL [options]
#   e.g.  sbatch --nodes=4 --cpus-per-task=32 launch/serve.sbatch Qwen/Qwen3-8B --replicas 2 --name qwen
#   GPUs  sbatch --ntasks-per-node=4 --gpus-per-node=4 launch/serve.sbatch Qwen/Qwen3-8B --device cuda
#
# Clients connect to --name, or to job-JOBID. USR1 comes a minute before the time limit, and starts the drain.
# The job outlives the loss of any node but its first, and the replica restarts on the rest.
#
#SBATCH --job-name=tprank
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --output=tprank-%j.log
set -euo pipefail

: "${SLURM_JOB_ID:?submit this script with sbatch}"

# This runs as a spooled copy, so only Slurm knows where the checkout is.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o | head -n 1) || true
script=${script%%.sbatch*} # some releases add its arguments
PATH=$PATH:${TPRANK_VENV:-${script%/*}/../.venv}/bin:${SLURM_SUBMIT_DIR:-.}/.venv/bin
if ! command -v tprank >/dev/null; then
  echo "serve.sbatch: there is no tprank on PATH or in .venv; run launch/setup.sh on a login node" >&2
  exit 1
fi

exec tprank serve "$@"
