"""Turns calls of ops into programs: kernel selection, partitioning and memory planning."""
