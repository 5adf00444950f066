"""The back ends of encoder-decoders."""
