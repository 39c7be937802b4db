"""Probes, and what they and callers' traffic say about each model."""
