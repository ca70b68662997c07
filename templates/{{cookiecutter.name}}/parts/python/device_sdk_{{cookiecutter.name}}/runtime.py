"""The device and its memory. There are no streams, so every call is done when it returns."""

from typing import Self

from device_sdk.plugin import Device, Submission

from . import driver


class CardDevice(Device[int]):
    def __init__(self) -> None:
        self.card = driver.Card()

    def allocate(self, size: int) -> int:
        return self.card.alloc(size)

    def deallocate(self, memory: int) -> None:
        self.card.free(memory)

    def upload(self, dst: int, offset: int, src: memoryview, on: Submission) -> None:
        self.card.write(dst, offset, src)

    def download(self, dst: memoryview, src: int, offset: int, on: Submission) -> None:
        self.card.read(src, offset, dst)

    def copy_peer(
        self,
        dst: int,
        dst_offset: int,
        peer: Self,
        src: int,
        src_offset: int,
        size: int,
        on: Submission,
    ) -> None:
        self.card.copy(dst, dst_offset, peer.card, src, src_offset, size)

    def statistics(self) -> tuple[int, int]:
        return self.card.free_bytes, driver.MEMORY_BYTES
