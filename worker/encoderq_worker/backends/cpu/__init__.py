"""The CPU back end for encoders, on ONNX Runtime."""
