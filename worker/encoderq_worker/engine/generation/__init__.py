"""The executor of encoder-decoders, in which a request lives for many steps."""
