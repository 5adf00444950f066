"""The ways to run a network. Only this package imports TensorRT, CuPy or ONNX Runtime."""
