"""The distributions over the members of each family of kinds."""
