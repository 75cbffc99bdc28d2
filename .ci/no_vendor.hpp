// Makes it an error to include a vendor's header, even one that is on the system include path.
#pragma once

#pragma GCC poison CUDA_VERSION CUDART_VERSION CCCL_VERSION NVTX_VERSION HIP_VERSION
