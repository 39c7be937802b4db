"""Tokenizers, chat templates, pooling, and the text that a model writes."""
