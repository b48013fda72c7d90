#!/bin/sh
# docker.sh [FLAG...] IMAGE [CMD...]: a container under a budget that it shares with every other one
# started this way. The image needs no change, and `vramcap status` on the host shows the group.
exec vramcap run --group containers --limit 8GiB -- docker run --rm --gpus all "$@"
