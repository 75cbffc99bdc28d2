#pragma once

// Every function of the driver, in groups by what the shim does with it and why. A name has its
// version, but no suffix for the per-thread stream. .ci/check_driver_functions.py compares this
// table with the CUDA headers and with the handlers.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "shim/gate.hpp"

namespace vmm::run {

enum class Treatment : std::uint8_t {
  handled,
  forwarded,
  retried,  ///< Forwarded. If it runs out of memory, it is made again once others have given room.
};

struct FunctionGroup {
  Need need;  ///< Only `Need::memory` wakes a sleeping program.
  Treatment treatment;
  std::string_view names;  ///< Separated by white space.
};

// clang-format off
inline constexpr FunctionGroup function_groups[] = {
  // They make or map memory, or change who can use it.
  {Need::memory, Treatment::handled, R"(
    cuCtxDisablePeerAccess cuCtxEnablePeerAccess cuMemAllocAsync cuMemAllocFromPoolAsync
    cuMemAllocManaged cuMemAllocPitch_v2 cuMemAlloc_v2 cuMemCreate cuMemMap cuMemMapArrayAsync
    cuMemPoolCreate cuMemPoolSetAccess cuMemRetainAllocationHandle cuMemSetAccess)"},

  // They share memory with another process or device.
  {Need::memory, Treatment::handled, R"(
    cuImportExternalMemory cuIpcCloseMemHandle cuIpcGetMemHandle cuIpcOpenMemHandle
    cuIpcOpenMemHandle_v2 cuLogicalEndpointBindAddr cuLogicalEndpointBindMem
    cuMemExportToShareableHandle cuMemGetHandleForAddressRange cuMemImportFromShareableHandle
    cuMemPoolImportPointer cuMulticastAddDevice cuMulticastBindAddr cuMulticastBindAddr_v2
    cuMulticastBindMem cuMulticastBindMem_v2 cuMulticastUnbind cuPointerSetAttribute)"},

  // They begin or end a context or a capture.
  {Need::memory, Treatment::handled, R"(
    cuCtxAttach cuCtxCreate cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4 cuCtxDestroy
    cuCtxDestroy_v2 cuCtxDetach cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2 cuGLCtxCreate
    cuGLCtxCreate_v2 cuGreenCtxCreate cuGreenCtxDestroy cuStreamBeginCapture
    cuStreamBeginCaptureToCig cuStreamBeginCaptureToGraph cuStreamBeginCapture_v2
    cuStreamBeginRecaptureToGraph cuStreamEndCapture cuStreamEndCaptureToCig cuVDPAUCtxCreate
    cuVDPAUCtxCreate_v2)"},

  // The allocations of a graph are the driver's, and may need room from other programs.
  {Need::memory, Treatment::handled, R"(
    cuGraphInstantiate cuGraphInstantiateWithFlags cuGraphInstantiateWithParams
    cuGraphInstantiate_v2 cuGraphLaunch cuGraphUpload)"},

  // They choose a current pool, which the shim asks the driver for at each allocation.
  {Need::context, Treatment::forwarded, R"(
    cuDeviceSetMemPool cuMemSetMemPool)"},

  // They wait for work, of which a sleeping program has none, and then pools release memory.
  {Need::progress, Treatment::handled, R"(
    cuCtxSynchronize cuCtxSynchronize_v2 cuEventSynchronize cuStreamSynchronize)"},

  // They ask about memory, and the shim corrects the driver's answer.
  {Need::memory, Treatment::handled, R"(
    cuMemGetAccess cuMemGetAddressRange_v2 cuMemGetAllocationPropertiesFromHandle
    cuMemHostGetDevicePointer_v2 cuMemHostGetFlags cuPointerGetAttribute cuPointerGetAttributes)"},

  // They copy or fill, and the driver does not know where the shim's allocations end.
  {Need::memory, Treatment::handled, R"(
    cuMemcpy cuMemcpy2DAsync_v2 cuMemcpy2DUnaligned_v2 cuMemcpy2D_v2 cuMemcpy3DAsync_v2
    cuMemcpy3DPeer cuMemcpy3DPeerAsync cuMemcpy3D_v2 cuMemcpyAsync cuMemcpyAtoD_v2
    cuMemcpyBatchAsync cuMemcpyBatchAsync_v2 cuMemcpyDtoA_v2 cuMemcpyDtoDAsync_v2
    cuMemcpyDtoD_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoH_v2 cuMemcpyHtoDAsync_v2 cuMemcpyHtoD_v2
    cuMemcpyPeer cuMemcpyPeerAsync cuMemcpyWithAttributesAsync cuMemsetD16Async cuMemsetD16_v2
    cuMemsetD2D16Async cuMemsetD2D16_v2 cuMemsetD2D32Async cuMemsetD2D32_v2 cuMemsetD2D8Async
    cuMemsetD2D8_v2 cuMemsetD32Async cuMemsetD32_v2 cuMemsetD8Async cuMemsetD8_v2)"},

  // The shim answers these, or frees, without the memory.
  {Need::context, Treatment::handled, R"(
    cuDeviceGetDefaultMemPool cuDeviceGetMemPool cuDeviceGraphMemTrim cuDevicePrimaryCtxRelease
    cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuDeviceTotalMem cuDeviceTotalMem_v2
    cuEventQuery cuGraphExecDestroy cuMemAddressFree cuMemFreeAsync cuMemFree_v2
    cuMemGetDefaultMemPool cuMemGetInfo_v2 cuMemGetMemPool cuMemHostUnregister cuMemPoolDestroy
    cuMemPoolGetAttribute cuMemPoolSetAttribute cuMemPoolTrimTo cuMemRelease cuMemUnmap
    cuStreamDestroy cuStreamDestroy_v2 cuStreamQuery)"},

  // It starts the shim.
  {Need::context, Treatment::handled, R"(
    cuInit)"},

  // They must give the shim's entry points.
  {Need::nothing, Treatment::handled, R"(
    cuGetProcAddress cuGetProcAddress_v2)"},

  // They need no context, or are what takes the contexts away and brings them back.
  {Need::nothing, Treatment::forwarded, R"(
    cuCheckpointOperationComplete cuCheckpointProcessCheckpoint
    cuCheckpointProcessGetRestoreThreadId cuCheckpointProcessGetState cuCheckpointProcessLock
    cuCheckpointProcessRestore cuCheckpointProcessUnlock cuDriverGetVersion cuGetErrorName
    cuGetErrorString)"},

  // They use only the driver's records in host memory, and it answers them even in a deep sleep.
  // They are `EntryLibrary::direct_functions`.
  {Need::nothing, Treatment::forwarded, R"(
    cuCtxGetCurrent cuCtxGetDevice cuCtxGetDevice_v2 cuCtxSetCurrent cuDevicePrimaryCtxGetState
    cuStreamIsCapturing)"},

  // They ask about a device, and nothing in the answer depends on its memory.
  {Need::context, Treatment::forwarded, R"(
    cuDevResourceGenerateDesc cuDevSmResourceSplit cuDevSmResourceSplitByCount
    cuDeviceCanAccessPeer cuDeviceComputeCapability cuDeviceGet cuDeviceGetAttribute
    cuDeviceGetByPCIBusId cuDeviceGetCliqueCount cuDeviceGetCliqueInfo cuDeviceGetCount
    cuDeviceGetDevResource cuDeviceGetExecAffinitySupport cuDeviceGetFabricClusterUuid
    cuDeviceGetHostAtomicCapabilities cuDeviceGetLuid cuDeviceGetName
    cuDeviceGetNvSciSyncAttributes cuDeviceGetP2PAtomicCapabilities cuDeviceGetP2PAttribute
    cuDeviceGetPCIBusId cuDeviceGetProperties cuDeviceGetTexture1DLinearMaxWidth cuDeviceGetUuid
    cuDeviceGetUuid_v2 cuGLGetDevices cuGLGetDevices_v2 cuLogicalEndpointGetLimits
    cuMemGetAllocationGranularity cuMulticastGetGranularity cuVDPAUGetDevice)"},

  // They choose or ask about a context, a stream, an event or a capture. All are the driver's own.
  {Need::context, Treatment::forwarded, R"(
    cuCtxFromGreenCtx cuCtxGetApiVersion cuCtxGetCacheConfig cuCtxGetDevResource
    cuCtxGetExecAffinity cuCtxGetFlags cuCtxGetId cuCtxGetLimit
    cuCtxGetSharedMemConfig cuCtxGetStreamPriorityRange cuCtxPopCurrent cuCtxPopCurrent_v2
    cuCtxPushCurrent cuCtxPushCurrent_v2
    cuEventElapsedTime cuEventElapsedTime_v2 cuGreenCtxGetDevResource cuGreenCtxGetId
    cuStreamGetAttribute cuStreamGetCaptureInfo cuStreamGetCaptureInfo_v2
    cuStreamGetCaptureInfo_v3 cuStreamGetCtx cuStreamGetCtx_v2 cuStreamGetDevResource
    cuStreamGetDevice cuStreamGetFlags cuStreamGetGreenCtx cuStreamGetId cuStreamGetPriority
    cuThreadExchangeStreamCaptureMode)"},

  // They read what the driver has recorded about an object of its own. An address in the answer is
  // one that the program gave, or is of the driver's own memory.
  {Need::context, Treatment::forwarded, R"(
    cuArray3DGetDescriptor cuArray3DGetDescriptor_v2 cuArrayGetDescriptor
    cuArrayGetDescriptor_v2 cuArrayGetMemoryRequirements cuArrayGetSparseProperties
    cuDeviceGetGraphMemAttribute cuFuncIsLoaded cuGraphBatchMemOpNodeGetParams
    cuGraphChildGraphNodeGetGraph cuGraphDebugDotPrint cuGraphEventRecordNodeGetEvent
    cuGraphEventWaitNodeGetEvent cuGraphExecGetFlags cuGraphExecGetId
    cuGraphExternalSemaphoresSignalNodeGetParams cuGraphExternalSemaphoresWaitNodeGetParams
    cuGraphGetEdges cuGraphGetEdges_v2 cuGraphGetId cuGraphGetNodes cuGraphGetRootNodes
    cuGraphHostNodeGetParams cuGraphKernelNodeGetAttribute cuGraphKernelNodeGetParams
    cuGraphKernelNodeGetParams_v2 cuGraphMemAllocNodeGetParams cuGraphMemFreeNodeGetParams
    cuGraphMemcpyNodeGetParams cuGraphMemsetNodeGetParams cuGraphNodeFindInClone
    cuGraphNodeGetContainingGraph cuGraphNodeGetDependencies cuGraphNodeGetDependencies_v2
    cuGraphNodeGetDependentNodes cuGraphNodeGetDependentNodes_v2 cuGraphNodeGetEnabled
    cuGraphNodeGetLocalId cuGraphNodeGetParams cuGraphNodeGetToolsId cuGraphNodeGetType
    cuGraphicsResourceGetMappedEglFrame cuGraphicsResourceGetMappedMipmappedArray
    cuGraphicsResourceGetMappedPointer_v2 cuGraphicsSubResourceGetMappedArray
    cuLogicalEndpointQuery cuMemPoolGetAccess cuMipmappedArrayGetMemoryRequirements
    cuMipmappedArrayGetSparseProperties cuModuleGetLoadingMode cuSurfObjectGetResourceDesc
    cuSurfRefGetArray cuTexObjectGetResourceDesc cuTexObjectGetResourceViewDesc
    cuTexObjectGetTextureDesc cuTexRefGetAddressMode cuTexRefGetAddress_v2 cuTexRefGetArray
    cuTexRefGetBorderColor cuTexRefGetFilterMode cuTexRefGetFlags cuTexRefGetFormat
    cuTexRefGetMaxAnisotropy cuTexRefGetMipmapFilterMode cuTexRefGetMipmapLevelBias
    cuTexRefGetMipmapLevelClamp cuTexRefGetMipmappedArray)"},

  // They destroy an object that holds none of the shim's memory, so a program can end in its sleep.
  {Need::context, Treatment::forwarded, R"(
    cuArrayDestroy cuDestroyExternalMemory cuDestroyExternalSemaphore cuEventDestroy
    cuEventDestroy_v2 cuGraphDestroy cuLibraryUnload cuLinkDestroy cuMemFreeHost
    cuMipmappedArrayDestroy cuModuleUnload cuSurfObjectDestroy cuTexObjectDestroy cuTexRefDestroy
    cuUserObjectRelease)"},

  // They are for logs, core dumps and notifications, which involve no memory.
  {Need::context, Treatment::forwarded, R"(
    cuCoredumpDeregisterCompleteCallback cuCoredumpDeregisterStartCallback
    cuCoredumpGetAttribute cuCoredumpGetAttributeGlobal cuCoredumpRegisterCompleteCallback
    cuCoredumpRegisterStartCallback cuCoredumpSetAttribute cuCoredumpSetAttributeGlobal
    cuDeviceRegisterAsyncNotification cuDeviceUnregisterAsyncNotification cuLogsCurrent
    cuLogsDumpToFile cuLogsDumpToMemory cuLogsRegisterCallback cuLogsUnregisterCallback)"},

  // The tables are private to NVIDIA's libraries, which allocate and launch through the public
  // functions.
  {Need::context, Treatment::forwarded, R"(
    cuGetExportTable)"},

  // They ask about code, which the driver may have to load first.
  {Need::context, Treatment::retried, R"(
    cuFuncGetAttribute cuFuncGetModule cuFuncGetName cuFuncGetParamCount cuFuncGetParamInfo
    cuKernelGetAttribute cuKernelGetLibrary cuKernelGetName cuKernelGetParamCount
    cuKernelGetParamInfo cuOccupancyAvailableDynamicSMemPerBlock
    cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters
    cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags
    cuOccupancyMaxPotentialClusterSize)"},

  // They load code, or make an object, in memory that is the driver's own and never sleeps.
  {Need::memory, Treatment::retried, R"(
    cuArray3DCreate cuArray3DCreate_v2 cuArrayCreate cuArrayCreate_v2 cuCtxSetLimit
    cuEventCreate cuFuncLoad cuFuncSetAttribute cuGreenCtxStreamCreate cuKernelGetFunction
    cuKernelSetAttribute cuLibraryEnumerateKernels cuLibraryGetGlobal cuLibraryGetKernel
    cuLibraryGetKernelCount cuLibraryGetManaged cuLibraryGetModule cuLibraryGetUnifiedFunction
    cuLibraryLoadData cuLibraryLoadFromFile cuMipmappedArrayCreate cuModuleEnumerateFunctions
    cuModuleGetFunction cuModuleGetFunctionCount cuModuleGetGlobal_v2 cuModuleGetSurfRef
    cuModuleGetTexRef cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary
    cuStreamCreate cuStreamCreateWithPriority)"},

  // They run or prepare work on addresses, which a wake has mapped again. The memory of a graph's
  // own allocations is the driver's.
  {Need::memory, Treatment::retried, R"(
    cuGraphAddMemAllocNode cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx)"},

  // They copy, fill or launch on addresses, which a wake has mapped again.
  {Need::memory, Treatment::forwarded, R"(
    cuCtxResetPersistingL2Cache cuFabricCpyBatchAsync cuFlushGPUDirectRDMAWrites cuLaunch
    cuLaunchCooperativeKernelMultiDevice cuLaunchGrid cuLaunchGridAsync
    cuMemBatchDecompressAsync cuMemcpy3DBatchAsync cuMemcpy3DBatchAsync_v2
    cuMemcpy3DWithAttributesAsync cuMemcpyAtoA cuMemcpyAtoA_v2 cuMemcpyAtoH cuMemcpyAtoHAsync
    cuMemcpyAtoHAsync_v2 cuMemcpyAtoH_v2 cuMemcpyHtoA cuMemcpyHtoAAsync cuMemcpyHtoAAsync_v2
    cuMemcpyHtoA_v2 cuStreamBatchMemOp cuStreamBatchMemOp_v2 cuStreamWaitValue32
    cuStreamWaitValue32_v2 cuStreamWaitValue64 cuStreamWaitValue64_v2 cuStreamWriteValue32
    cuStreamWriteValue32_v2 cuStreamWriteValue64 cuStreamWriteValue64_v2)"},

  // They store addresses for later work. Addresses never move, and that work wakes the program.
  {Need::memory, Treatment::forwarded, R"(
    cuGraphAddBatchMemOpNode cuGraphAddChildGraphNode cuGraphAddDependencies
    cuGraphAddDependencies_v2 cuGraphAddEmptyNode cuGraphAddEventRecordNode
    cuGraphAddEventWaitNode cuGraphAddExternalSemaphoresSignalNode
    cuGraphAddExternalSemaphoresWaitNode cuGraphAddHostNode cuGraphAddKernelNode
    cuGraphAddKernelNode_v2 cuGraphAddMemFreeNode cuGraphAddMemcpyNode cuGraphAddMemsetNode
    cuGraphAddNode cuGraphAddNode_v2 cuGraphAddNode_v3 cuGraphBatchMemOpNodeSetParams
    cuGraphClone cuGraphConditionalHandleCreate cuGraphCreate cuGraphDestroyNode
    cuGraphEventRecordNodeSetEvent cuGraphEventWaitNodeSetEvent
    cuGraphExecBatchMemOpNodeSetParams cuGraphExecChildGraphNodeSetParams
    cuGraphExecEventRecordNodeSetEvent cuGraphExecEventWaitNodeSetEvent
    cuGraphExecExternalSemaphoresSignalNodeSetParams
    cuGraphExecExternalSemaphoresWaitNodeSetParams cuGraphExecHostNodeSetParams
    cuGraphExecKernelNodeSetParams cuGraphExecKernelNodeSetParams_v2
    cuGraphExecMemcpyNodeSetParams cuGraphExecMemsetNodeSetParams cuGraphExecNodeSetParams
    cuGraphExecUpdate cuGraphExecUpdate_v2 cuGraphExternalSemaphoresSignalNodeSetParams
    cuGraphExternalSemaphoresWaitNodeSetParams cuGraphHostNodeSetParams
    cuGraphKernelNodeCopyAttributes cuGraphKernelNodeSetAttribute cuGraphKernelNodeSetParams
    cuGraphKernelNodeSetParams_v2 cuGraphMemcpyNodeSetParams cuGraphMemsetNodeSetParams
    cuGraphNodeSetEnabled cuGraphNodeSetParams cuGraphNodeSetParams_v2 cuGraphReleaseUserObject
    cuGraphRemoveDependencies cuGraphRemoveDependencies_v2 cuGraphRetainUserObject
    cuParamSetSize cuParamSetTexRef cuParamSetf cuParamSeti cuParamSetv cuStreamCopyAttributes
    cuStreamSetAttribute cuStreamUpdateCaptureDependencies cuStreamUpdateCaptureDependencies_v2
    cuSurfObjectCreate cuSurfRefSetArray cuTensorMapEncodeIm2col cuTensorMapEncodeIm2colWide
    cuTensorMapEncodeTiled cuTensorMapReplaceAddress cuTensorMapSetAllocationClass
    cuTexObjectCreate cuTexRefCreate cuTexRefSetAddress2D_v2 cuTexRefSetAddress2D_v3
    cuTexRefSetAddressMode cuTexRefSetAddress_v2 cuTexRefSetArray cuTexRefSetBorderColor
    cuTexRefSetFilterMode cuTexRefSetFlags cuTexRefSetFormat cuTexRefSetMaxAnisotropy
    cuTexRefSetMipmapFilterMode cuTexRefSetMipmapLevelBias cuTexRefSetMipmapLevelClamp
    cuTexRefSetMipmappedArray cuUserObjectCreate cuUserObjectRetain)"},

  // They order work in the driver's own streams. A stream can join a capture this way, but the
  // capture ends in the stream where it began.
  {Need::memory, Treatment::forwarded, R"(
    cuCtxRecordEvent cuCtxWaitEvent cuEventCreateFromEGLSync cuEventRecord
    cuEventRecordWithFlags cuGreenCtxRecordEvent cuGreenCtxWaitEvent cuImportExternalSemaphore
    cuIpcGetEventHandle cuIpcOpenEventHandle cuLaunchHostFunc cuLaunchHostFunc_v2
    cuSignalExternalSemaphoresAsync cuStreamAddCallback cuStreamWaitEvent
    cuWaitExternalSemaphoresAsync)"},

  // They are for host or managed memory, which is always the driver's own. With other memory the
  // driver must find it mapped, to refuse it as usual.
  {Need::memory, Treatment::forwarded, R"(
    cuMemAdvise cuMemAdvise_v2 cuMemAllocHost cuMemAllocHost_v2
    cuMemDiscardAndPrefetchBatchAsync cuMemDiscardBatchAsync cuMemGetLocationInfo cuMemHostAlloc
    cuMemHostRegister cuMemHostRegister_v2 cuMemPrefetchAsync cuMemPrefetchAsync_v2
    cuMemPrefetchBatchAsync cuMemRangeGetAttribute cuMemRangeGetAttributes
    cuStreamAttachMemAsync)"},

  // They are for memory that a graphics API or another library owns.
  {Need::memory, Treatment::forwarded, R"(
    cuEGLStreamConsumerAcquireFrame cuEGLStreamConsumerConnect
    cuEGLStreamConsumerConnectWithFlags cuEGLStreamConsumerDisconnect
    cuEGLStreamConsumerReleaseFrame cuEGLStreamProducerConnect cuEGLStreamProducerDisconnect
    cuEGLStreamProducerPresentFrame cuEGLStreamProducerReturnFrame
    cuExternalMemoryGetMappedBuffer cuExternalMemoryGetMappedMipmappedArray cuGLInit
    cuGLMapBufferObjectAsync_v2 cuGLMapBufferObject_v2 cuGLRegisterBufferObject
    cuGLSetBufferObjectMapFlags cuGLUnmapBufferObject cuGLUnmapBufferObjectAsync
    cuGLUnregisterBufferObject cuGraphicsEGLRegisterImage cuGraphicsGLRegisterBuffer
    cuGraphicsGLRegisterImage cuGraphicsMapResources cuGraphicsResourceSetMapFlags
    cuGraphicsResourceSetMapFlags_v2 cuGraphicsUnmapResources cuGraphicsUnregisterResource
    cuGraphicsVDPAURegisterOutputSurface cuGraphicsVDPAURegisterVideoSurface)"},

  // They manage an object of the driver's own, and bind none of the shim's memory to it.
  {Need::memory, Treatment::forwarded, R"(
    cuArrayGetPlane cuDeviceSetGraphMemAttribute cuLogicalEndpointAddDevice
    cuLogicalEndpointCreate cuLogicalEndpointDestroy cuLogicalEndpointExport
    cuLogicalEndpointIdRelease cuLogicalEndpointIdReserve cuLogicalEndpointImport
    cuLogicalEndpointUnbind cuMemAddressReserve cuMemPoolExportPointer
    cuMemPoolExportToShareableHandle cuMemPoolImportFromShareableHandle cuMipmappedArrayGetLevel
    cuMulticastCreate)"},

  // They compile code or change a setting, and involve no device memory.
  {Need::memory, Treatment::forwarded, R"(
    cuCtxSetCacheConfig cuCtxSetFlags cuCtxSetSharedMemConfig cuDevicePrimaryCtxSetFlags
    cuDevicePrimaryCtxSetFlags_v2 cuFuncSetBlockShape cuFuncSetCacheConfig
    cuFuncSetSharedMemConfig cuFuncSetSharedSize cuKernelSetCacheConfig cuLinkAddData
    cuLinkAddData_v2 cuLinkAddFile cuLinkAddFile_v2 cuLinkComplete cuLinkCreate cuLinkCreate_v2
    cuProfilerInitialize cuProfilerStart cuProfilerStop)"},

  // Their pointers and sizes have 32 bits, so they cannot name the shim's memory.
  {Need::memory, Treatment::forwarded, R"(
    cuGLMapBufferObject cuGLMapBufferObjectAsync cuGraphicsResourceGetMappedPointer cuMemAlloc
    cuMemAllocPitch cuMemFree cuMemGetAddressRange cuMemGetInfo cuMemHostGetDevicePointer
    cuMemcpy2D cuMemcpy2DAsync cuMemcpy2DUnaligned cuMemcpy3D cuMemcpy3DAsync cuMemcpyAtoD
    cuMemcpyDtoA cuMemcpyDtoD cuMemcpyDtoDAsync cuMemcpyDtoH cuMemcpyDtoHAsync cuMemcpyHtoD
    cuMemcpyHtoDAsync cuMemsetD16 cuMemsetD2D16 cuMemsetD2D32 cuMemsetD2D8 cuMemsetD32
    cuMemsetD8 cuModuleGetGlobal cuTexRefGetAddress cuTexRefSetAddress cuTexRefSetAddress2D)"},
};
// clang-format on

/// Null for a function that is newer than the table.
inline const FunctionGroup* group_of(std::string_view name) {
  static const auto* const groups = [] {
    auto* const by_name = new std::unordered_map<std::string_view, const FunctionGroup*>;
    for (const FunctionGroup& group : function_groups) {
      for (std::size_t end = 0; end < group.names.size();) {
        const std::size_t start = group.names.find_first_not_of(" \n", end);
        end = group.names.find_first_of(" \n", start);
        by_name->emplace(group.names.substr(start, end - start), &group);
      }
    }
    return by_name;
  }();
  const auto found = groups->find(name);
  return found != groups->end() ? found->second : nullptr;
}

inline Need need_of(std::string_view name) {
  if (name.starts_with("cudbg")) return Need::nothing;  // A debugger calls these at any moment.
  const FunctionGroup* group = group_of(name);
  return group != nullptr ? group->need : Need::memory;
}

}  // namespace vmm::run
