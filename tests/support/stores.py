"""A store for ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

from device_sdk import Error


class MemoryStore:
    def __init__(self):
        self.values, self.lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value.encode()

    def get(self, key):
        return self.values[key]

    def add(self, key, amount):
        with self.lock:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]


def together(*functions):
    """Each function's result, or the error that it raised."""

    def outcome(function):
        try:
            return function()
        except Error as error:
            return error

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(outcome, functions))
