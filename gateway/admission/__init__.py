"""Decides which requests go to Triton now, which wait, and which are refused with 429."""
