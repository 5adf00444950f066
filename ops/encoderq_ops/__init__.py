"""The command line and the tools behind it. The worker is imported only where it is needed."""
