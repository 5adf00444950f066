"""Matrix multiplications (GEMMs): the libraries that can run them, and the choice among those."""
