"""What the /v1 routes cost: embeddings against /infer, and streamed tokens."""
