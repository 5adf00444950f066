"""The worker's side of Redis: claiming entries, holding their leases, and committing outcomes."""
