"""The sets of values that the built-in leaves allow, and how to draw from them."""
