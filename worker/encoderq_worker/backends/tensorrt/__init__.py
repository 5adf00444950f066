"""The GPU path: TensorRT engines for the token-wise segments, and CuPy kernels around them."""
