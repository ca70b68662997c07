"""The commands that need the framework. They join `device-sdk` through entry points."""
