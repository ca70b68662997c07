"""Extents that are not fixed: expressions of symbols, with the conditions under which they hold."""
