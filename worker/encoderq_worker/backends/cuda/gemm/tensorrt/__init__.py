"""GEMMs through TensorRT, with an engine for each shape and bucket."""
