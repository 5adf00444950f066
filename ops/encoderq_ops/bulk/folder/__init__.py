"""`encoderq run`: any task over many inputs, with an output for each in one folder.

The command lists the inputs, and the manifest says which are left to do. Each of a few processes
then takes one after another: input -> batches -> Window -> columns -> output.
"""
