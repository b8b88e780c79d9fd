#include <algorithm>
#include <exception>
#include <thread>
#include <vector>

#include "pack_frames.h"

// One build serves every x86-64: the loader picks the AVX2 copy where the CPU has it.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VLK_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VLK_VECTORISED
#endif

namespace {

constexpr int64_t kPatchesWorthAThread = 512;

template <class Format>
VLK_BODY void pack_as(const PackJob& job, int64_t first, int64_t last) {
  for (int64_t patch = first; patch < last; ++patch) {
    const vlk::PatchSource source = vlk::locate(job, patch);
    for (int line = 0; line < vlk::kLines; ++line) vlk::pack_line<Format>(job, source, patch, line);
  }
}

VLK_VECTORISED void pack_patches(PackJob job, int64_t first, int64_t last) {
  if (job.dtype == 0) pack_as<vlk::Float32>(job, first, last);
  if (job.dtype == 1) pack_as<vlk::BFloat16>(job, first, last);
  if (job.dtype == 2) pack_as<vlk::Float16>(job, first, last);
}

}  // namespace

extern "C" void vlk_pack_frames_cpu(const PackJob* job, int threads) {
  const int64_t patches = vlk::patch_count(*job);
  const int64_t parts = std::max<int64_t>(1, std::min<int64_t>(threads, patches / kPatchesWorthAThread));
  std::vector<std::thread> workers;
  for (int64_t part = 1; part < parts; ++part) {
    const int64_t first = patches * part / parts, last = patches * (part + 1) / parts;
    try {
      workers.emplace_back(pack_patches, *job, first, last);
    } catch (const std::exception&) {  // no thread to be had
      pack_patches(*job, first, last);
    }
  }
  pack_patches(*job, 0, patches / parts);
  for (std::thread& worker : workers) worker.join();
}
