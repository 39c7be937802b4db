"""Tensors to and from JSON, binary data and files. Nothing here does I/O."""
