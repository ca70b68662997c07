"""The host's side of the op extension: a plugin's own ops and fusion patterns.

`table` reads what the plugin declares, and `definitions` makes catalogue entries of it: the rule
from `signature`, the samples from `samples`, the reference from `functions` or the decomposition,
and the bound from `tolerance`.
"""
