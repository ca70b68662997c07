"""Reverse-mode automatic differentiation.

`variable` is what a tensor offers, `record` builds the graph as ops run, `graph` runs it
backwards, and `rules` is the table of gradients. The last three load when first needed.
"""

from framework_core.autograd.variable import AutogradError, no_grad

__all__ = ["AutogradError", "no_grad"]
