#!/usr/bin/env bash
# Runs an ep-moe command on a Slurm allocation, with one rank for each GPU. From the checkout:
#     sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sbatch train MODEL DATA --output FOLDER --ep-size 8
# A run saves and stops five minutes before the time limit, and resumes when it is requeued or submitted again.
# PYTHON names the interpreter.
#SBATCH --job-name ep-moe
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal TERM@300
#SBATCH --open-mode append
set -eu

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR NNODES=$SLURM_JOB_NUM_NODES

# Slurm sets SLURM_NODEID on each node, so the inner shell has to expand it.
exec srun --kill-on-bad-exit bash -c 'NODE_RANK=$SLURM_NODEID exec launch/multi_node.sh "$@"' bash "${RANKS_PER_NODE:-gpu}" "$@"
