#!/usr/bin/env bash
# Runs an ep-moe command on several machines. Start it on each of them, changing only NODE_RANK.
# Node 0 is the one at MASTER_ADDR, and prints the results. PYTHON names the interpreter.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: NNODES=N NODE_RANK=I MASTER_ADDR=HOST [MASTER_PORT=29500] $0 RANKS_PER_NODE COMMAND [ARGUMENT]..." >&2
    exit 2
fi
ranks=$1
shift
set -- "${@//\$/\$\$}" # torchrun reads $$ as $
# A run saves when it is told to stop, and torchrun would kill it after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

exec "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes "${NNODES:?set it to the number of machines}" \
    --node-rank "${NODE_RANK:?set it to the number of this machine, counting from 0}" \
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "$ranks" -m ep_moe "$@"
