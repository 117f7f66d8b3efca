"""Settings for the examples in docstrings."""

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _as_in_a_users_program(doctest_namespace):
    """Examples take `import torch` as read, and a class that one defines is not the library's."""
    doctest_namespace.update(torch=torch, __name__="__main__")
