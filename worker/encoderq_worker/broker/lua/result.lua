-- Stores the final state of a workflow's later step, which will never run.
--
-- KEYS[1]  celery-task-meta-<id>
-- ARGV     the state as Celery encodes it, and how many ms it is kept
-- include results
ignore_memory_limit()
write_result(KEYS[1], ARGV[1], ARGV[2])
