"""Starts a Triton on this machine, and restarts it when it exits or hangs."""
