"""What costly clients do to a real proxy, and how much one process carries."""
