"""The other way to run the matrix products: through cuBLASLt, in FP16, BF16 or FP8."""
