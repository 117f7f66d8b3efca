"""The version of the JSON format and its limits, which hold for writing as for reading."""

VERSION = 1

#: The longest JSON text, and the longest description of the objects in a `torch.save` file.
MAX_BYTES = 128 * 2**20
#: The most levels of specs within specs.
MAX_LEVELS = 64
#: The most dims of an array, as in NumPy, and the most levels within any other field's value.
MAX_DIMS = 64
#: The most levels of brackets. A level of specs takes up to three.
MAX_BRACKETS = 3 * MAX_LEVELS + MAX_DIMS
#: The most values that data may repeat by reference, as YAML's aliases and pickles do.
MAX_VALUES = 2**24
