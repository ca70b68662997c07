"""A plugin's collectives, and what ranks need to find and to watch each other through a store."""

from device_sdk._native import create_unique_id
from device_sdk.runtime.collectives import Collective, Communicator, Kind, Reduction, reduced
from device_sdk.runtime.rendezvous import Rendezvous, Store
from device_sdk.runtime.watchdog import CallLog, LoggedCall, Watchdog

__all__ = [
    "CallLog",
    "Collective",
    "Communicator",
    "Kind",
    "LoggedCall",
    "Reduction",
    "Rendezvous",
    "Store",
    "Watchdog",
    "create_unique_id",
    "reduced",
]
