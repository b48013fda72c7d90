"""One suite for the simulated card and for real GPUs. `scripts/gpu-check` runs it."""
