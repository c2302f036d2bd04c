#!/usr/bin/env bash
# A file of requests as a Slurm job, which requeues itself until every row is answered. Set up first, on a login node:
# launch/setup.sh
#
#   sbatch [sbatch's options] launch/batch.sbatch MODEL IN OUT [options of tprank batch]
#   e.g.  sbatch --array=0-3 launch/batch.sbatch Qwen/Qwen3-8B in.jsonl out-%a.jsonl --shard %a/4
#   table sbatch launch/batch.sbatch MODEL reviews.parquet run.jsonl --template 'Positive or negative? {body}' \
#           --labels positive,negative --table labelled.parquet
#   GPUs  sbatch --ntasks-per-node=4 --gpus-per-node=4 launch/batch.sbatch Qwen/Qwen3-8B in.jsonl out.jsonl --device cuda
#
# In OUT and in --shard, %a stands for the index in a job array.
#
#SBATCH --job-name=tprank-batch
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=tprank-batch-%j.log
set -euo pipefail

readonly UNFINISHED=75 FRUITLESS_RUNS=3

fail() {
  echo "batch.sbatch: $1" >&2
  exit "$2"
}

: "${SLURM_JOB_ID:?submit this script with sbatch}"
(($# >= 3)) || fail "usage: sbatch launch/batch.sbatch MODEL IN OUT [options]" 2

# This runs as a spooled copy, so only Slurm knows where the checkout is.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o | head -n 1) || true
script=${script%%.sbatch*} # some releases add its arguments
PATH=$PATH:${TPRANK_VENV:-${script%/*}/../.venv}/bin:${SLURM_SUBMIT_DIR:-.}/.venv/bin
command -v tprank >/dev/null || fail "there is no tprank on PATH or in .venv; run launch/setup.sh on a login node" 1

index=${SLURM_ARRAY_TASK_ID:-%a}
model=$1 input=$2 output=${3//%a/$index}
options=()
previous=""
for word in "${@:4}"; do
  [[ $previous != --shard && $word != --shard=* ]] || word=${word//%a/$index}
  options+=("$word")
  previous=$word
done

# A recording may take several runs, which save its windows beside the output.
written() {
  stat --format=%s -- "$output" 2>/dev/null || echo 0
  stat --format='%n %s' -- "$output".tprank-windows/* 2>/dev/null || true
}
before=$(written)

tprank batch --model "$model" "${options[@]}" -- "$input" "$output" &
child=$!
ended_by_slurm=false
trap 'kill -USR1 "$child" 2>/dev/null || true' USR1
trap 'ended_by_slurm=true; kill -TERM "$child" 2>/dev/null || true' TERM
while kill -0 "$child" 2>/dev/null; do # a trap cuts `wait` short
  wait "$child" || true
done
wait "$child" && status=0 || status=$?

if ((status == 128 + $(kill -l USR1))); then # the warning came before tprank was listening for it
  status=$UNFINISHED
fi
# TERM means that the job is cancelled, or that Slurm is requeueing it already.
if ((status == UNFINISHED)) && ! $ended_by_slurm; then
  if [[ $(written) == "$before" ]] && ((${SLURM_RESTART_COUNT:-0} + 1 >= FRUITLESS_RUNS)); then
    fail "this run answered no row, so the job is not requeued; it may need a longer --time" "$status"
  fi
  echo "batch.sbatch: unfinished, so the job is requeued" >&2
  job=$SLURM_JOB_ID # for one task of an array, that is the whole array's id
  [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  scontrol requeue "$job"
fi
exit "$status"
