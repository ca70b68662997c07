"""What a case is given."""

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from device_sdk.conformance.harness.driver import Driver, RawDevice
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.conformance.harness.waivers import Config
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import PluginLoadError
from device_sdk.ops.definition import OpDef
from device_sdk.runtime.device import Device, DeviceInfo
from device_sdk.runtime.discovery import get_device, registry
from device_sdk.verify.compare import NumericProfile
from device_sdk.verify.subgraph import Node


class Context:
    """The plugin under test, within one worker process."""

    def __init__(self, settings: Mapping[str, Any], config: Config) -> None:
        self.plugin, self.index = registry.target(settings["target"], settings["options"])
        self.seed: int = settings["seed"]
        self.timeout: float = settings["timeout"]
        self.config = config
        self.case = ""
        self.carried = ""  # from the same case in an earlier process
        self.carry = ""  # which a case sets to be run again in a later one
        self.shrinks = False  # whether the case has failed, and runs again to say more
        self.route = ""  # which a case sets to say how it ran
        self.needed: set[str] = set()  # the declarations that have excused a result so far
        self.stall_copies = 2  # as many as last kept a stream busy for long enough

    @functools.cached_property
    def device(self) -> Device:
        """The device as the host serves it."""
        device = get_device(f"{self.plugin.name}:{self.index}")
        device._is_under_test = True
        if compiler := self.plugin.compiler:  # a binary on disk may be an earlier build's
            self.plugin.compiler = compiler._replace(loads=False)
        return device

    @functools.cached_property
    def table_is_sound(self) -> bool:
        try:
            self.device._plugin.custom_ops()
        except PluginLoadError:
            return False
        return True

    @property
    def custom_ops(self) -> Mapping[str, OpDef]:
        """None, if their table is wrong."""
        return self.plugin.custom_ops() if self.table_is_sound else {}

    def profile(self, op: OpDef, dtype: DType) -> NumericProfile:
        """The device's numeric profile, and the vendor's widening of this bound."""
        profile = NumericProfile.of(self._info, *self.config.widening(op.name, str(dtype)))
        return profile._replace(needed=self.needed)

    def profile_of(self, node: Node) -> NumericProfile:
        """A waiver names the dtype of the operands' values: of the first that is no bool."""
        given = [x.layout.dtype for x in node.inputs if x] + [node.outputs[0].dtype]
        return self.profile(node.op, next((d for d in given if d.kind != "b"), given[0]))

    @functools.cached_property
    def _info(self) -> DeviceInfo:
        return registry.plugin(self.plugin.name).describe(self.index)

    def entropy(self) -> list[int]:
        return [self.seed, zlib.crc32(self.case.encode())]

    def start(self, case: str, carried: str = "") -> None:
        self.case, self.carried, self.carry, self.route = case, carried, "", ""
        self.__dict__.pop("_rng", None)

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.entropy())

    def noise(self, count: int) -> HostArray:
        return np.frombuffer(self._rng.bytes(count), np.uint8).copy()

    @contextlib.contextmanager
    def driver(self, growth: int = 0) -> Iterator[Driver]:
        """A new instance of the plugin, to be called directly. It must leak nothing."""
        driver = Driver(self.plugin, self.index, growth)
        try:
            yield driver
        except CaseUnsupported:
            driver.close()
            raise
        except BaseException:
            _abandoned.append(driver)  # its work may still be running; the worker is replaced
            raise
        driver.close()

    @contextlib.contextmanager
    def opened(self) -> Iterator[RawDevice]:
        """The device under test, in a new instance of the plugin."""
        with self.driver() as driver:
            yield driver.open()


_abandoned: list[Driver] = []
