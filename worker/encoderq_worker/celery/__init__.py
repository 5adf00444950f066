"""Everything that touches Celery's internals."""
