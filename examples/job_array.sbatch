#!/bin/bash
# Runs one job as an array of Slurm tasks, each with a GPU. The arguments are those of `batchmill run`:
#
#   sbatch examples/job_array.sbatch 'in/*.parquet' -o out/ --model Qwen/Qwen3-8B --prompt '{{ text }}'
#
# To resume, or to use another number of tasks, submit it again, such as with `sbatch --array=0-3 …`.
# To run only some tasks of 16, name them and their number: `TASKS=16 sbatch --array=3,7 …`.

#SBATCH --job-name=batchmill
#SBATCH --array=0-15
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --requeue
#SBATCH --open-mode=append

# With `exec`, Slurm's signal to stop reaches the command, which then saves its work.
exec batchmill run "$@" --shard "$SLURM_ARRAY_TASK_ID/${TASKS:-$SLURM_ARRAY_TASK_COUNT}"
