#!/bin/sh
# Checks and times the GPU in stages, and keeps each result in a folder as it comes.
#
#   sh run.sh [cuda] [wgpu] [--out DIR] [--stages values,speed,rest] [--jobs N]
#   CHECKS_ONLY=1 sh run.sh     the same as --stages values
#   PYTHON=python3 sh run.sh    the Python that has peers/requirements.txt
set -eu
if [ -n "${CHECKS_ONLY:-}" ]; then
    set -- --stages values "$@"
fi
exec "$(dirname "$0")/xtask" gpu-stages --python "${PYTHON:-python3}" "$@"
