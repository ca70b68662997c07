"""The tensor, and what every other part of the framework needs of it."""
