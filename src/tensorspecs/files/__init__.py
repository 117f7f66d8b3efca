"""Spec files: the JSON format, and readers of configs, models and other libraries' files."""
