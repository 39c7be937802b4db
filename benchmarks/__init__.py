"""Measurements that are too slow, or too sensitive to the machine, for the tests."""
