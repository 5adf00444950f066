"""The worker as Celery's tools see it: signals, remote control, inspection and events."""
