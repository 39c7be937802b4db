"""Who may go to Triton now, who waits, and who is refused."""
