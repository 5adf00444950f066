"""Celery's task messages, results and workflows."""
