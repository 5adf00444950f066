"""The GPU path: a pass is a list of steps, and one CUDA graph for each token bucket holds it."""
