// From uint8 frames to normalised patch rows: the body that the CPU and CUDA kernels share.
// It uses no shared memory, barriers or shuffles, so looping over it on a host tests what a GPU runs.
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define VLK_BODY __host__ __device__ __forceinline__
#else
#define VLK_BODY inline __attribute__((always_inline))
#endif

// Mirrored by `PackJob` in vlkernels/native/libraries.py.
struct PackJob {
  const uint8_t* frames;  // [count, 3, height, width], with a last stride of 1
  void* rows;             // [patches, 6 * side * side], aligned to 16 bytes
  int64_t count, height, width;
  int64_t frame_stride, channel_stride, row_stride;
  float mean[3], deviation[3];  // on the scale of 0 to 255
  int32_t dtype;                // 0 float32, 1 bfloat16, 2 float16
  int32_t side;                 // pixels along a patch: 14 or 16
};

namespace vlk {

// A patch's row is this many lines of `side` pixels, by channel, then frame, then y.
VLK_BODY int line_count(int side) { return 3 * 2 * side; }

VLK_BODY uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The 16-bit formats round to nearest even, as PyTorch does. Values are finite: the deviation is checked.
struct Float32 {
  using Stored = float;
  static VLK_BODY Stored from(float value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static VLK_BODY Stored from(float value) {
    const uint32_t bits = bits_of(value);
    return static_cast<Stored>((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
  }
};

struct Float16 {
  using Stored = uint16_t;
  static VLK_BODY Stored from(float value) {
    const uint32_t sign = bits_of(value) >> 16 & 0x8000u, size = bits_of(value) & 0x7FFFFFFFu;
    // Next to 0.5 a float's steps are those of a subnormal half, so the addition does the rounding.
    const uint32_t subnormal = bits_of((value < 0 ? -value : value) + 0.5f) - bits_of(0.5f);
    const uint32_t normal = (size - (112u << 23) + 0xFFFu + (size >> 13 & 1u)) >> 13;
    return static_cast<Stored>(sign | (size < 113u << 23 ? subnormal : normal < 0x7C00u ? normal : 0x7C00u));
  }
};

struct PatchSource {
  const uint8_t* corner;  // in the pair's first frame
  int64_t to_second_frame;
};

VLK_BODY int64_t patch_count(const PackJob& job) {
  return (job.count + 1) / 2 * (job.height / job.side) * (job.width / job.side);
}

// Patches go by frame pair, then by 2 x 2 block, then within the block. An odd last frame is its own partner.
template <int kSide>
VLK_BODY PatchSource locate(const PackJob& job, int64_t patch) {
  const int64_t across = job.width / (2 * kSide), per_pair = across * (job.height / (2 * kSide));
  const int64_t frame = patch / 4 / per_pair * 2, block = patch / 4 % per_pair;
  const int64_t y = (block / across * 2 + patch / 2 % 2) * kSide, x = (block % across * 2 + patch % 2) * kSide;
  return {job.frames + frame * job.frame_stride + y * job.row_stride + x, frame + 1 < job.count ? job.frame_stride : 0};
}

template <class Format, int kSide>
VLK_BODY void pack_line(const PackJob& job, const PatchSource& source, int64_t patch, int line) {
  using Stored = typename Format::Stored;
  const int channel = line / (2 * kSide);
  const float mean = job.mean[channel], deviation = job.deviation[channel];
  // Local copies cannot alias, which lets the compilers use vector loads and stores.
  uint8_t pixels[kSide];
  struct alignas(kSide % 8 ? 2 * sizeof(Stored) : 16) Line {
    Stored values[kSide];
  } packed;
  static_assert(sizeof(Line) == kSide * sizeof(Stored), "lines lie end to end");
  memcpy(pixels,
         source.corner + channel * job.channel_stride + line / kSide % 2 * source.to_second_frame +
             line % kSide * job.row_stride,
         sizeof pixels);
  // A true division, as in the processor: a reciprocal would differ in the last bit.
  for (int x = 0; x < kSide; ++x) packed.values[x] = Format::from((pixels[x] - mean) / deviation);
  static_cast<Line*>(job.rows)[patch * line_count(kSide) + line] = packed;
}

}  // namespace vlk
