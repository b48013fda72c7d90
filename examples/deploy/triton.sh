#!/bin/sh
# triton.sh MODEL_REPO: Triton with TensorRT-LLM, its MPI ranks and Python stubs under one budget.
# Run it from the root of TensorRT-LLM's repository (1.x).
#
# --advertise: the KV cache is sized from this, so 10% of the card is left for the pool to grow into.
# --wait: the launcher exits at once; this keeps the group, and the container, up with the server.
exec vramcap run --group triton --limit 95% --advertise 85% --wait -- \
    python3 triton_backend/scripts/launch_triton_server.py --world_size "${WORLD_SIZE:-1}" --model_repo "${1:?}"
