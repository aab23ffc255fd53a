#!/bin/bash
# Shares `vcr-train prepare` or `vcr-train study` between the tasks of a Slurm array.
#
#   ready=$(sbatch --parsable --array=0-7 --gres=gpu:1 array.sbatch prepare --data vcr)
#   sbatch --dependency=afterok:$ready --array=0-7 --gres=gpu:1 \
#       array.sbatch study alignment --data vcr --out runs/alignment
#
# All nodes must see the same folders. A task that is requeued or submitted again continues its
# work. VCR_TRAIN names the program if it is not on the PATH.
#
#SBATCH --job-name=vcr-train
#SBATCH --output=vcr-train-%A-%a.log
#SBATCH --open-mode=append
#SBATCH --requeue
# A GPU's own threads spin while they wait, so fewer cores starve the loader.
#SBATCH --cpus-per-task=4
set -euo pipefail

: "${SLURM_ARRAY_TASK_ID:?submit this with sbatch --array=0-N}"
# Numbers with gaps would leave some of the work undone.
if ((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "error: --array must be one range, such as 0-7" >&2
    exit 2
fi
shard=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT
export RAYON_NUM_THREADS=${RAYON_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}}
exec "${VCR_TRAIN:-vcr-train}" "$@" --shard "$shard"
