"""The health of each model. monitor.py and prober.py do the I/O; start at evaluator.py."""
