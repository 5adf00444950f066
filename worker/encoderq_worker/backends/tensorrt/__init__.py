"""The default way to run the token-wise segments: a TensorRT engine for each."""
