"""A plugin's collectives. The framework starts the ranks, and carries the unique id to them."""

from device_sdk._native import create_unique_id
from device_sdk.runtime.collectives import Collective, Communicator, Kind, Reduction

__all__ = ["Collective", "Communicator", "Kind", "Reduction", "create_unique_id"]
