"""Puts a worker together, and runs it as a Celery node."""
