"""Judges what a device computed against the references, for conformance and for porting."""
