"""`encoderq verify`: asks two ways of running a model the same things, and compares the answers."""
