"""NVML, through ctypes: the view of the card from outside the program."""

import ctypes
import struct
from typing import Any

LIBRARY = "libnvidia-ml.so.1"
MOST_PROCESSES = 1024
NOT_SUPPORTED = 3
UNAVAILABLE = (1 << 64) - 1


class NvmlError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} gave {code}")
        self.code = code


class Nvml:
    def __init__(self, uuid: str, library: str = LIBRARY) -> None:
        self.library = ctypes.CDLL(library)
        self.device = ctypes.c_void_p()
        self.call("nvmlInit_v2")
        device = ctypes.byref(self.device)
        if self.library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), device):
            self.call("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}".encode(), device)

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.library, function)(*arguments):
            raise NvmlError(function, code)

    def driver_version(self) -> str:
        text = ctypes.create_string_buffer(96)
        self.call("nvmlSystemGetDriverVersion", text, len(text))
        return text.value.decode()

    def every_uuid(self) -> list[str]:
        """Of all the machine's cards, by NVML's numbers, and without the prefix."""
        count, device, text = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
        self.call("nvmlDeviceGetCount_v2", ctypes.byref(count))
        uuids = []
        for index in range(count.value):
            self.call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(device))
            self.call("nvmlDeviceGetUUID", device, text, len(text))
            uuids.append(text.value.decode().removeprefix("GPU-"))
        return uuids

    def memory(self) -> dict[str, int]:
        raw = ctypes.create_string_buffer(struct.pack("<I", 0x02000028), 40)
        self.call("nvmlDeviceGetMemoryInfo_v2", self.device, raw)
        total, reserved, free, used = struct.unpack("<8x4Q", raw.raw)
        return {"total": total, "reserved": reserved, "free": free, "used": used}

    def used(self) -> int:
        """An integrated card has no figure of its own, but its processes have."""
        try:
            return self.memory()["used"]
        except NvmlError as error:
            if error.code != NOT_SUPPORTED:
                raise
            return sum(self.processes().values())

    def processes(self) -> dict[int, int]:
        """Bytes by pid, for the processes that have a figure."""
        count = ctypes.c_uint(MOST_PROCESSES)
        raw = ctypes.create_string_buffer(24 * MOST_PROCESSES)
        listing = self.library.nvmlDeviceGetComputeRunningProcesses_v2
        if listing(self.device, ctypes.byref(count), raw):
            return {}
        entries = struct.iter_unpack("<I4xQ8x", raw.raw[: 24 * count.value])
        return {pid: used for pid, used in entries if used not in (0, UNAVAILABLE)}
