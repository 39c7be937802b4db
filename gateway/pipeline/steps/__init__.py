"""The steps that lifecycle.py calls, one in each file."""
