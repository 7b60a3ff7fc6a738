#!/usr/bin/env bash
# Runs `ep-moe train` on this machine with DeepSpeed's back end. PYTHON names the interpreter, and
# CONFIG the ZeRO settings.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: [CONFIG=zero2.json] $0 RANKS MODEL DATA... --output FOLDER [OPTION]..." >&2
    exit 2
fi
ranks=$1
shift

# DeepSpeed's own launcher discards CUDA_VISIBLE_DEVICES when it is given a number of ranks, and passes on no SIGTERM.
exec "$(dirname "$0")/one_node.sh" "$ranks" train \
    --backend deepspeed --deepspeed-config "${CONFIG:-$(dirname "$0")/zero2.json}" "$@"
