"""Finds the model behind a name, and loads and unloads models."""
