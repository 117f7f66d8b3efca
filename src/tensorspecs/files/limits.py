"""The version of the JSON format and its limits, which hold for writing as for reading."""

VERSION = 1

#: The longest JSON text, and the longest description of the objects in a `torch.save` file.
MAX_BYTES = 128 * 2**20
#: The longest YAML or TOML text. Their parsers are written in Python, and are far slower.
MAX_CONFIG_BYTES = 4 * 2**20
#: The most levels of specs within specs.
MAX_LEVELS = 64
#: The most dims of an array, as in NumPy, and the most levels within any other field's value.
MAX_DIMS = 64
#: The most levels of brackets. A level of specs takes up to three.
MAX_BRACKETS = 3 * MAX_LEVELS + MAX_DIMS
#: The most values that a pickle, or the data given to `from_dict`, may repeat by reference.
MAX_VALUES = 2**24
#: The most values that the aliases of a YAML file may repeat.
MAX_ALIASED_VALUES = 2**20
