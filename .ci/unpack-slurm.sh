#!/usr/bin/env bash
# Unpack Debian 13's Slurm 24.11, with all that it links to, for tests/cluster. Needs root, mmdebstrap and patchelf.
#
#   .ci/unpack-slurm.sh DIR && TPRANK_TEST_SLURM=DIR tests/run.sh tests/cluster
set -euo pipefail

prefix=$(realpath --canonicalize-missing "${1:?usage: .ci/unpack-slurm.sh DIR}")
root=$prefix/root
if [[ ! -d $root ]]; then
  # shellcheck disable=SC2016 # apt's own placeholder
  archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | tail -n 1)
  mkdir -p "$prefix/bin"
  mmdebstrap --quiet --variant=extract --include=slurmctld,slurmd,slurm-client \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg trixie "$root" "$archive"
fi

plugins=$(realpath "$root"/usr/lib/*/slurm-wlm)
rm -f "$plugins"/mpi_pmix*.so # away from its own system, this plugin hangs every step that asks for it
ln -sfn "$plugins" "$prefix/plugins"
# The programs need a newer C library than the machine may have. LD_LIBRARY_PATH would give it to the jobs too, and a
# daemon that is started through the loader can't execute itself again, so each program has the paths written into it.
for program in "$root"/usr/bin/{sbatch,scancel,scontrol,sinfo,squeue,srun} "$root"/usr/sbin/slurm*-wlm; do
  patchelf --output "$prefix/bin/$(basename "$program" -wlm)" --force-rpath --set-rpath "$plugins:${plugins%/*}" \
    --set-interpreter "${plugins%/*}/$(basename "$(patchelf --print-interpreter "$program")")" "$program"
done
