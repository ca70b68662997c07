"""What cases are written with: the plugin under test, guarded launches, and processes."""
