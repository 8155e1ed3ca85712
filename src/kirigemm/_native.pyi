# native/python/devices.cpp

class DeviceInfo:
    name: str
    arch: str
    major: int
    minor: int
    sm_count: int
    l2_bytes: int
    memory_bytes: int
    smem_per_block_bytes: int

def backend() -> str: ...
def device_count() -> int: ...
def current_device() -> int: ...
def device_info(ordinal: int, /) -> DeviceInfo: ...
def cluster_capacity(ordinal: int, size: int, /) -> int: ...
