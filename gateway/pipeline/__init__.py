"""What happens to every inference request, whatever its wire format. Start at lifecycle.py."""
