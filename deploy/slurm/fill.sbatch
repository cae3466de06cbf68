#!/usr/bin/env bash
# sbatch --nodes=64 fill.sbatch SOURCE DEST [COMMAND...]
#
# Copies SOURCE to DEST on the local disk of every node of the job, reading it once, and
# then runs COMMAND with srun. SOURCE is a directory or hf://ORG/NAME@REV.
set -euo pipefail
(($# >= 2)) || { echo "usage: sbatch fill.sbatch SOURCE DEST [COMMAND...]" >&2 && exit 2; }

# A subshell, so that the key and the server end before COMMAND starts.
(
	# The job has its own key, which srun hands on, and a free port.
	HEADRACE_KEY=$(head -c 32 /dev/urandom | base64)
	export HEADRACE_KEY
	exec {output}< <(exec headrace serve --listen :0 -- "$1")
	server=$!
	trap 'kill "$server" 2>/dev/null && wait "$server"' EXIT

	# The server prints "headrace pull ADDRESS DEST".
	read -r -t 600 -u "$output" _ _ address _ || { echo "the source did not start" >&2 && exit 1; }
	srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit --label \
		headrace pull -- "headrace://${address//\'/}" "$2"
)

(($# == 2)) || exec srun "${@:3}"
