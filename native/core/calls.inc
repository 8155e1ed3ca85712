// Every driver function that the core calls. The includer defines the three macros; tests use them to hold each
// prototype against the vendors' headers. Handles and device addresses are `void*`, and enumerations are `int`.
//
//   KG_BOTH(member, CUDA symbol, HIP symbol, parameters...)
//   KG_CUDA(member, symbol, required, parameters...)
//   KG_HIP(member, symbol, required, parameters...)

KG_BOTH(init, cuInit, hipInit, unsigned)
KG_BOTH(device_count, cuDeviceGetCount, hipGetDeviceCount, int*)
KG_BOTH(device_get, cuDeviceGet, hipDeviceGet, int*, int)
KG_BOTH(device_name, cuDeviceGetName, hipDeviceGetName, char*, int, int)
KG_BOTH(device_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, size_t*, int)
KG_BOTH(device_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, int*, int, int)
KG_BOTH(device_current, cuCtxGetDevice, hipGetDevice, int*)
KG_BOTH(device_synchronize, cuCtxSynchronize, hipDeviceSynchronize, void)

KG_BOTH(module_load, cuModuleLoadDataEx, hipModuleLoadDataEx, void**, const void*, unsigned, int*, void**)
KG_BOTH(module_unload, cuModuleUnload, hipModuleUnload, void*)
KG_BOTH(module_function, cuModuleGetFunction, hipModuleGetFunction, void**, void*, const char*)
KG_BOTH(function_attribute, cuFuncGetAttribute, hipFuncGetAttribute, int*, int, void*)
KG_BOTH(launch, cuLaunchKernel, hipModuleLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned,
        unsigned, unsigned, void*, void**, void**)

KG_BOTH(stream_create, cuStreamCreate, hipStreamCreateWithFlags, void**, unsigned)
KG_BOTH(stream_destroy, cuStreamDestroy_v2, hipStreamDestroy, void*)
KG_BOTH(stream_synchronize, cuStreamSynchronize, hipStreamSynchronize, void*)
KG_BOTH(stream_wait_event, cuStreamWaitEvent, hipStreamWaitEvent, void*, void*, unsigned)
KG_BOTH(event_create, cuEventCreate, hipEventCreateWithFlags, void**, unsigned)
KG_BOTH(event_destroy, cuEventDestroy_v2, hipEventDestroy, void*)
KG_BOTH(event_record, cuEventRecord, hipEventRecord, void*, void*)
KG_BOTH(event_synchronize, cuEventSynchronize, hipEventSynchronize, void*)
KG_BOTH(event_elapsed, cuEventElapsedTime, hipEventElapsedTime, float*, void*, void*)

KG_BOTH(allocate, cuMemAlloc_v2, hipMalloc, void**, size_t)
KG_BOTH(allocate_managed, cuMemAllocManaged, hipMallocManaged, void**, size_t, unsigned)
KG_BOTH(free, cuMemFree_v2, hipFree, void*)
KG_BOTH(fill8, cuMemsetD8Async, hipMemsetD8Async, void*, unsigned char, size_t, void*)
KG_BOTH(fill16, cuMemsetD16Async, hipMemsetD16Async, void*, unsigned short, size_t, void*)
KG_BOTH(fill32, cuMemsetD32Async, hipMemsetD32Async, void*, unsigned, size_t, void*)
KG_BOTH(host_register, cuMemHostRegister_v2, hipHostRegister, void*, size_t, unsigned)
KG_BOTH(host_unregister, cuMemHostUnregister, hipHostUnregister, void*)

KG_CUDA(cuda_error_name, cuGetErrorName, true, int, const char**)
KG_CUDA(cuda_error_text, cuGetErrorString, true, int, const char**)
KG_CUDA(cuda_copy, cuMemcpyAsync, true, void*, const void*, size_t, void*)
KG_CUDA(context_retain, cuDevicePrimaryCtxRetain, true, void**, int)
KG_CUDA(context_current, cuCtxGetCurrent, true, void**)
KG_CUDA(context_set, cuCtxSetCurrent, true, void*)
KG_CUDA(context_push, cuCtxPushCurrent_v2, true, void*)
KG_CUDA(context_pop, cuCtxPopCurrent_v2, true, void**)
KG_CUDA(cuda_capture_mode, cuThreadExchangeStreamCaptureMode, true, int*)
KG_CUDA(function_set_attribute, cuFuncSetAttribute, true, void*, int, int)
KG_CUDA(function_parameter, cuFuncGetParamInfo, false, void*, size_t, size_t*, size_t*)
KG_CUDA(launch_extended, cuLaunchKernelEx, false, const cuda::LaunchConfig*, void*, void**, void**)
KG_CUDA(capture_info, cuStreamGetCaptureInfo_v3, false, void*, int*, uint64_t*, void**, void* const**,
        const cuda::GraphEdge**, size_t*)
KG_CUDA(node_dependencies, cuGraphNodeGetDependencies_v2, false, void*, void**, cuda::GraphEdge*, size_t*)
KG_CUDA(active_clusters, cuOccupancyMaxActiveClusters, false, int*, void*, const cuda::LaunchConfig*)
KG_CUDA(encode_tensor_map, cuTensorMapEncodeTiled, false, void*, int, uint32_t, void*, const uint64_t*,
        const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)

KG_HIP(hip_copy, hipMemcpyAsync, true, void*, const void*, size_t, int, void*)
KG_HIP(device_set, hipSetDevice, true, int)
KG_HIP(device_properties, hipGetDeviceProperties, true, hip::DeviceProperties*, int)
// HIP 5.2 has neither of these, and nor have its headers.
#ifndef KG_OLD_HIP
KG_HIP(hip_capture_mode, hipThreadExchangeStreamCaptureMode, false, int*)
KG_HIP(launch_cooperative, hipModuleLaunchCooperativeKernel, false, void*, unsigned, unsigned, unsigned, unsigned,
       unsigned, unsigned, unsigned, void*, void**)
#endif

#undef KG_BOTH
#undef KG_CUDA
#undef KG_HIP
