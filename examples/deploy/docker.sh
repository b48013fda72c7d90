#!/bin/sh
# docker.sh IMAGE [CMD...]: a container under a budget that it shares with every other one started
# this way. The image needs no change, and `vramcap status` on the host shows the group.
set -eu
cap=$(vramcap env --format docker --group containers --limit 8GiB)
eval "exec docker run --rm --gpus all $cap" '"$@"'
