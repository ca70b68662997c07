"""The expressions in which plugins and frameworks write rewrite patterns."""

from device_sdk.ops.expression import Apply, Name, Pattern, Term, evaluate, walk

__all__ = ["Apply", "Name", "Pattern", "Term", "evaluate", "walk"]
