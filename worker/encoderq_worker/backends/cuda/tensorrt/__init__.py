"""The default way to run the matrix products: a TensorRT engine for each shape."""
