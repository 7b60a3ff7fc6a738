#!/usr/bin/env bash
# Runs an ep-moe command on several ranks of this machine. PYTHON names the interpreter.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: $0 RANKS COMMAND [ARGUMENT]...    (RANKS: a number, or 'gpu' for one rank per GPU)" >&2
    exit 2
fi
ranks=$1
shift
set -- "${@//\$/\$\$}" # torchrun reads $$ as $
# A run saves when it is told to stop, and torchrun would kill it after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

# The loopback address works also where the machine's own name does not resolve.
exec "${PYTHON:-python3}" -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
    --nproc-per-node "$ranks" -m ep_moe "$@"
