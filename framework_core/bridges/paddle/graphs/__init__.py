"""Whole graphs from Paddle's programs. shim/recording.h records their kernels on tapes."""
