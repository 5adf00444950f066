"""CUDA kernels over packed tokens: `launch` runs them, and `reference` says in NumPy what they do.

Texts lie end to end in `[tokens, width]` arrays, and text `i` is rows `offsets[i]:offsets[i + 1]`.
"""
