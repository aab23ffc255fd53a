#!/bin/bash
# Shares `vcr-train prepare` or `vcr-train study` between the tasks of a Slurm array.
#
#   ready=$(sbatch --parsable --array=0-7 --gres=gpu:1 array.sbatch prepare --data vcr)
#   sbatch --dependency=afterok:$ready --array=0-7 --gres=gpu:1 \
#       array.sbatch study alignment --data vcr --out runs/alignment
#
# All nodes must see the same folders. A task that is requeued or submitted again continues its
# work. To submit only some tasks again, say how many there were: SHARDS=8 sbatch --array=3,5 ...
# VCR_TRAIN names the program if it is not on the PATH. Options of sbatch override those below.
#
#SBATCH --job-name=vcr-train
#SBATCH --output=vcr-train-%A-%a.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --time=24:00:00
#SBATCH --mem=32G
# A GPU's own threads spin while they wait, so fewer cores starve the loader.
#SBATCH --cpus-per-task=4
# Training saves a checkpoint five minutes before the time is up.
#SBATCH --signal=B:TERM@300
set -euo pipefail

: "${SLURM_ARRAY_TASK_ID:?submit this with sbatch --array=0-N}"
# Any other numbers are a part of an array whose size only the user knows.
if [ -z "${SHARDS:-}" ] &&
    ((SLURM_ARRAY_TASK_MIN > 1 || SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT ||
        SLURM_ARRAY_TASK_MAX == 1 && SLURM_ARRAY_TASK_COUNT == 1)); then
    echo "error: give --array as one range from 0 or 1, such as 0-7, or set SHARDS" >&2
    exit 2
fi
shard=$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}
export RAYON_NUM_THREADS=${RAYON_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}}
exec "${VCR_TRAIN:-vcr-train}" "$@" --shard "$shard"
