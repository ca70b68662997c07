"""Reverse-mode automatic differentiation.

`variable` is what a tensor offers, `record` builds the `graph` as ops run, `engine` runs it
backwards, and `rules` is the table of gradients. All but the first load when first needed.
"""

from framework_core.core.variable import AutogradError, no_grad

__all__ = ["AutogradError", "no_grad"]
