#!/bin/sh
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=1
#
# sbatch slurm.sbatch CMD...: the job's tasks on each node share 10 GiB of each card.
# vramcap goes inside srun, so that each node makes its own group and finds its own library.
exec srun vramcap run --group "slurm-$SLURM_JOB_ID" --limit 10GiB -- "$@"
