"""The health of each model. Only monitor.py and prober.py do I/O; start at evaluator.py."""
