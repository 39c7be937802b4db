"""HTTP: routes, body reading and access. With app.py, the only code that knows FastAPI."""
