"""The gateway's own API: POST /infer and GET /models."""
