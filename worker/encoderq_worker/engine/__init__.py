"""Decides what runs when, after TensorRT-LLM's executor. It knows no Redis and no GPU."""
