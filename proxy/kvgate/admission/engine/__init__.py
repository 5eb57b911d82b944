"""What one engine can take: its cache, its speed, and what its metrics add."""
