"""`encoderq embed`: a vector or a named failure for each row of a file, however often it is killed.

Reader -> batches -> Window -> Spool (OUT.partial/, with its checkpoint) -> outputs -> OUT
"""
