/* A CUDA driver for Triton's real launcher. It runs nothing, and refuses what an H100's driver documents as invalid. */
#include <stdint.h>
#include <stdio.h>

#include "cuda.h"

enum { OPT_IN_SHARED = 232448, PLAIN_SHARED = 49152, MOST_FUNCTIONS = 4096 };

int launches, descriptors;
static int allowed_shared[MOST_FUNCTIONS], functions;
static const char *last_error = "";

#define REQUIRE(condition) \
  if (!(condition)) return last_error = #condition, CUDA_ERROR_INVALID_VALUE
#define SUCCEEDS(name) \
  int name##_stand_in(void) __asm__(#name); \
  int name##_stand_in(void) { return CUDA_SUCCESS; }

SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttribute) /* the launcher asks in place, so a pointer stays as it is */

CUresult cuDriverGetVersion(int *version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = last_error, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? OPT_IN_SHARED : 132;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  REQUIRE(functions < MOST_FUNCTIONS);
  allowed_shared[functions] = PLAIN_SHARED;
  return *function = (CUfunction)&allowed_shared[functions++], CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= OPT_IN_SHARED);
  return *(int *)function = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  REQUIRE(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX);
  REQUIRE(config->gridDimY >= 1 && config->gridDimY <= 65535 && config->gridDimZ >= 1 && config->gridDimZ <= 65535);
  REQUIRE(config->blockDimX * config->blockDimY * config->blockDimZ <= 1024);
  REQUIRE(config->sharedMemBytes <= (unsigned)*(int *)function);
  return ++launches, CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 || type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ||
          type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  REQUIRE(rank >= 1 && rank <= 5 && (uintptr_t)address % 16 == 0);
  for (unsigned axis = 0; axis < rank; ++axis) {
    REQUIRE(sizes[axis] >= 1 && sizes[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256);
    REQUIRE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
  }
  REQUIRE(2 * box[0] % 16 == 0 && (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || 2 * box[0] <= 16u << swizzle));
  return ++descriptors, CUDA_SUCCESS;
}
