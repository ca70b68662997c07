"""`device-sdk tune`: finds the fastest parallel layout of a training command, in any framework."""
