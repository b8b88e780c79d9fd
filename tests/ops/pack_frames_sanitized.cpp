// Runs the shared body on buffers of exactly the right size, for AddressSanitizer to watch.
// With an argument it claims one frame too many, which must be caught.
#include <cstdio>
#include <utility>
#include <vector>

#include "../../csrc/pack_frames.h"

extern "C" void vlk_pack_patches_cpu(const PackJob* job, int threads);

int main(int arguments, char**) {
  int runs = 0;
  for (auto [count, side] : {std::pair{1, 16}, {2, 16}, {5, 16}, {1, 14}, {2, 14}, {5, 14}})
    for (int64_t height : {2 * side, 26 * side})
      for (int64_t width : {2 * side, 6 * side, 30 * side})
        for (int32_t dtype : {0, 1, 2}) {
          std::vector<uint8_t> frames(count * 3 * height * width, 255);
          PackJob job{frames.data(), nullptr, count + arguments - 1, height, width, 3 * height * width, height * width,
                      width, {127.5f, 127.5f, 127.5f}, {127.5f, 127.5f, 127.5f}, dtype, side};
          std::vector<uint16_t> rows(vlk::patch_count(job) * 6 * side * side * (dtype == 0 ? 2 : 1));
          job.rows = rows.data();
          vlk_pack_patches_cpu(&job, 3);
          if (rows.back() != (dtype == 2 ? 0x3C00 : 0x3F80)) return 1;  // the high half of 1.0
          ++runs;
        }
  std::printf("%d clean runs\n", runs);
}
