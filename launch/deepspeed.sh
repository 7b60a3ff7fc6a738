#!/usr/bin/env bash
# Runs `ep-moe train` on this machine with DeepSpeed's launcher and back end. PYTHON names the interpreter, and
# CONFIG the ZeRO settings.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: [CONFIG=zero2.json] $0 RANKS MODEL DATA... --output FOLDER [OPTION]..." >&2
    exit 2
fi
ranks=$1
shift

exec "${PYTHON:-python3}" -m deepspeed.launcher.runner --num_gpus "$ranks" --master_port "${MASTER_PORT:-29500}" \
    --no_local_rank --module ep_moe train \
    --backend deepspeed --deepspeed-config "${CONFIG:-$(dirname "$0")/zero2.json}" "$@"
