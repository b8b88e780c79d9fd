#include <cuda_runtime.h>

#include "pack_frames.h"

namespace {

// A block is four patches and a thread is one line, so neighbouring threads write neighbouring bytes.
template <class Format>
__global__ void pack_frames_kernel(const __grid_constant__ PackJob job) {
  const int64_t patch = int64_t{blockIdx.x} * 4 + threadIdx.y;
  vlk::pack_line<Format>(job, vlk::locate(job, patch), patch, threadIdx.x);
}

}  // namespace

// Returns CUDA's error text, or null.
extern "C" const char* vlk_pack_frames_cuda(const PackJob* job, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    const dim3 grid(static_cast<unsigned>(vlk::patch_count(*job) / 4)), block(vlk::kLines, 4);
    const cudaStream_t queue = static_cast<cudaStream_t>(stream);
    if (job->dtype == 0) pack_frames_kernel<vlk::Float32><<<grid, block, 0, queue>>>(*job);
    if (job->dtype == 1) pack_frames_kernel<vlk::BFloat16><<<grid, block, 0, queue>>>(*job);
    if (job->dtype == 2) pack_frames_kernel<vlk::Float16><<<grid, block, 0, queue>>>(*job);
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
