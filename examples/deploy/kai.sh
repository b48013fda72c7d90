#!/bin/sh
# kai.sh CMD...: the entry point of a pod that KAI Scheduler has given a fraction of a card, by the
# annotation gpu-fraction or gpu-memory. KAI passes that fraction as GPU_PORTION, such as 0.25.
set -eu
percent=$(awk -v portion="${GPU_PORTION:?the pod has no fraction of a card}" 'BEGIN { print portion * 100 }')
exec vramcap run --group pod --limit "$percent%" -- "$@"
