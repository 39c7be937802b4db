"""Sends requests that wait together to Triton as one call. Start at merger.py."""
