"""Makes the API reference show the examples of docstrings as code."""

import griffe


class ExampleSections(griffe.Extension):
    """Griffe reads a doctest only under the title "Examples", and else takes it for Markdown."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
