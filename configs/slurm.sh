#!/bin/bash
# Usage: sbatch [--nodes N] [--gpus-per-node N] configs/slurm.sh CONFIG SCRIPT [ARGUMENT ...]
# Submit it with the Python environment active. The allocation replaces the file's machine and process counts.
#SBATCH --job-name=colo
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

config=${1:?Give a launch file, then a script and its arguments.}
shift
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# srun starts one launcher on each machine. The inner shell expands SLURM_NODEID there, not here.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config "$config" \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "${hosts%%$'\n'*}" \
  --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
  "$@"
