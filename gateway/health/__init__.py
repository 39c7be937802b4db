"""Decides each model's health, from probes and from callers' traffic."""
