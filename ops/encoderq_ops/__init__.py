"""The command line and the tools behind it. Only commands that load a model need the worker extra."""
