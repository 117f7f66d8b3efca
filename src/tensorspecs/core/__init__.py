"""What every spec shares: the declaration, and the structure that follows from it."""
