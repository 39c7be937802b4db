"""OpenAI's API, and Cohere's rerank."""
