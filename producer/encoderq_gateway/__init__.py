"""An HTTP gateway to encoderq. It is a producer like any other, and keeps no state of its own.

`encoderq gateway` runs it. Its modules are private.
"""
