"""The bulk commands. They share the readers, `sending`, `columns`, `formats` and `progress`.

`folder` is `encoderq run`, which resumes by the input; `single` is `encoderq embed`, by the row.
"""
