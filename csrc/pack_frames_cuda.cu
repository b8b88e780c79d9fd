#include <cuda_runtime.h>

#include "pack_frames.h"

namespace {

// A block is four patches and a thread is one line, so neighbouring threads write neighbouring bytes.
template <class Format, int kSide>
__global__ void pack_frames_kernel(const __grid_constant__ PackJob job) {
  const int64_t patch = int64_t{blockIdx.x} * 4 + threadIdx.y;
  vlk::pack_line<Format, kSide>(job, vlk::locate<kSide>(job, patch), patch, threadIdx.x);
}

template <int kSide>
void launch(const PackJob& job, cudaStream_t queue) {
  const dim3 grid(static_cast<unsigned>(vlk::patch_count(job) / 4)), block(vlk::line_count(kSide), 4);
  if (job.dtype == 0) pack_frames_kernel<vlk::Float32, kSide><<<grid, block, 0, queue>>>(job);
  if (job.dtype == 1) pack_frames_kernel<vlk::BFloat16, kSide><<<grid, block, 0, queue>>>(job);
  if (job.dtype == 2) pack_frames_kernel<vlk::Float16, kSide><<<grid, block, 0, queue>>>(job);
}

}  // namespace

// Returns CUDA's error text, or null.
extern "C" const char* vlk_pack_patches_cuda(const PackJob* job, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    const cudaStream_t queue = static_cast<cudaStream_t>(stream);
    if (job->side == 14) launch<14>(*job, queue);
    if (job->side == 16) launch<16>(*job, queue);
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
