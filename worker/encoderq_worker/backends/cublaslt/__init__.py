"""The other way to run the token-wise segments: cuBLASLt products between our own kernels."""
