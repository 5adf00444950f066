"""The formats of requests and replies: the native one, and Celery's."""
