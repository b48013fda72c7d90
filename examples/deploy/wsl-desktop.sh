#!/bin/sh
# Source this from ~/.profile. All CUDA programs that you start then share three quarters of the
# card, and leave 512 MiB free on top of whatever Windows holds.
# To change that while they run: vramcap set desktop --limit 50%
eval "$(vramcap env --group desktop --limit 75% --headroom 512MiB)"
