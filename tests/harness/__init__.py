"""Traffic by both protocols while workers and Redis are killed, and a ledger to check it by.

python -m tests.harness --help
python -m tests.harness.failover --help
"""
