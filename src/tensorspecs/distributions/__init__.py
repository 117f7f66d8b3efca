"""The distributions of the built-in leaves, and the mathematics that they share."""
