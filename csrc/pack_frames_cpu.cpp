#include <algorithm>
#include <exception>
#include <thread>
#include <vector>

#include "pack_frames.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

// One build serves every x86-64: the loader picks the AVX2 copy where the CPU has it.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VLK_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VLK_VECTORISED
#endif

namespace {

constexpr int64_t kPatchesWorthAThread = 512;

template <class Format, int kSide>
VLK_BODY void pack_as(const PackJob& job, int64_t first, int64_t last) {
  for (int64_t patch = first; patch < last; ++patch) {
    const vlk::PatchSource source = vlk::locate<kSide>(job, patch);
    for (int line = 0; line < vlk::line_count(kSide); ++line) vlk::pack_line<Format, kSide>(job, source, patch, line);
  }
}

template <int kSide>
VLK_BODY void pack_with_side(const PackJob& job, int64_t first, int64_t last) {
  if (job.dtype == 0) pack_as<vlk::Float32, kSide>(job, first, last);
  if (job.dtype == 1) pack_as<vlk::BFloat16, kSide>(job, first, last);
  if (job.dtype == 2) pack_as<vlk::Float16, kSide>(job, first, last);
}

VLK_VECTORISED void pack_patches(PackJob job, int64_t first, int64_t last) {
  if (job.side == 14) pack_with_side<14>(job, first, last);
  if (job.side == 16) pack_with_side<16>(job, first, last);
}

// The rows are fresh memory, and faulting it in 4 KiB at a time takes longer than filling it. This is only a hint.
void ask_for_huge_pages(void* start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + kPage - 1) / kPage * kPage, last = (address + bytes) / kPage * kPage;
  if (last > first) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

extern "C" void vlk_pack_patches_cpu(const PackJob* job, int threads) {
  const int64_t patches = vlk::patch_count(*job);
  ask_for_huge_pages(job->rows, patches * vlk::line_count(job->side) * job->side * (job->dtype == 0 ? 4 : 2));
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
