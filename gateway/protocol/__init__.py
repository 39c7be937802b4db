"""Tensors to and from JSON, binary and files. No I/O."""
