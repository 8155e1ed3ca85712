"""The GPU driver, CUDA's or HIP's, for Python. The first call loads it; importing does not."""

from kirigemm.runtime.devices import DeviceInfo, backend, cluster_capacity, current_device, device_count, device_info

__all__ = ["DeviceInfo", "backend", "cluster_capacity", "current_device", "device_count", "device_info"]
