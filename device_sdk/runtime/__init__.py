"""Plugins and their devices: discovery, options, memory, streams and fallback."""
