#!/bin/sh
# Checks and times the GPU, and keeps what it prints in ./gpu-results.
#
#   sh run.sh [cuda] [wgpu]     by default each of the two that this machine has
#   CHECKS_ONLY=1 sh run.sh     no benchmarks
#   PYTHON=python3 sh run.sh    on CUDA, PyTorch too; it needs peers/requirements.txt
set -u
xtask="$(dirname "$0")/xtask"
mkdir -p gpu-results
failed=0

task() {
    result="gpu-results/$backend-$1.txt"
    shift
    echo "== $backend: $*"
    "$xtask" "$@" --backend "$backend" >"$result" 2>"${result%.txt}.log" || failed=1
    cat "${result%.txt}.log" "$result"
}

bench() {
    if [ "$backend" = cuda ] && [ -n "${PYTHON:-}" ]; then
        task "$@" --peers --python "$PYTHON"
    else
        task "$@"
    fi
}

if [ $# = 0 ]; then
    for backend in cuda wgpu; do
        "$xtask" device --backend "$backend" && set -- "$@" "$backend"
    done
fi
[ $# = 0 ] && echo "error: this machine has no GPU backend" >&2 && exit 1

for backend; do
    task check-losses check-losses
    task check-models check-models
    [ -n "${CHECKS_ONLY:-}" ] && continue
    bench bench-losses bench-losses
    bench bench-train bench-train
    [ "$backend" = cuda ] && bench bench-train-bf16 bench-train --only train --set train.precision=bf16
done
[ "$failed" = 0 ] && echo "all passed" || echo "something FAILED; see above"
exit "$failed"
