"""Turns audio files into windows of samples. Importing its modules needs PyAV."""
