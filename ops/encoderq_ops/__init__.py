"""The command line and its tools. Only the commands that load a model need the worker extra."""
