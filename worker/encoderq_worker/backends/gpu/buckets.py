"""The sizes, in tokens, that batches are padded to. Each has a CUDA graph."""

_SMALLEST = 32
# Below this a pass takes about as long whatever its size.
_FINE_FROM = 512


def token_buckets(max_num_tokens: int, fine: bool = False) -> list[int]:
    """Powers of two, and if `fine`, three more between each pair, so that little is padding."""
    sizes = [_SMALLEST << shift for shift in range(max_num_tokens.bit_length())]
    if fine:
        sizes += [size * part // 4 for size in sizes if size >= _FINE_FROM for part in (5, 6, 7)]
    return [*sorted(size for size in sizes if size < max_num_tokens), max_num_tokens]
