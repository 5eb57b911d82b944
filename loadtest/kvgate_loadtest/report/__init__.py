"""Records for people: in the terminal, and side by side in one HTML page."""
