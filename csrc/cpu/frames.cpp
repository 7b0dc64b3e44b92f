// Between planar clips and the window of frames behind each output frame, as a planar image.
#include "channelwise.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

// Calls visit(the frame's offset in the clips, or -1 for padding, its offset in the windows) for
// all that comes from one channel of one clip.
template <class Visit>
DUDLEY_INLINE void each_frame(const Framing& f, Index sample, Index channel, Visit visit) {
  for (Index output = 0; output < f.outputs; ++output) {
    for (Index tap = 0; tap < f.taps; ++tap) {
      const Index frame = output * f.stride + tap * f.dilation - f.padding;
      const Index from = ((sample * f.channels + channel) * f.inputs + frame) * f.pixels;
      const Index plane = ((sample * f.outputs + output) * f.channels + channel) * f.taps + tap;
      visit(frame < 0 || frame >= f.inputs ? -1 : from, plane * f.pixels);
    }
  }
}

}  // namespace

template <int kWidth>
void gather_frames(const Framing& f, const float* clips, float* windows, int threads) {
  share_vectors(f.batch * f.channels, f.outputs * f.taps * f.pixels, threads, [&](Index item) {
    each_frame(f, item / f.channels, item % f.channels, [&](Index frame, Index plane) {
      if (frame < 0) return clear(windows + plane, f.pixels);
      __builtin_memcpy(windows + plane, clips + frame, f.pixels * sizeof(float));
    });
  });
}

template <int kWidth>
void overlap_frames(const Framing& f, const float* windows, float* clips, int threads) {
  share_vectors(f.batch * f.channels, f.outputs * f.taps * f.pixels, threads, [&](Index item) {
    clear(clips + item * f.inputs * f.pixels, f.inputs * f.pixels);
    each_frame(f, item / f.channels, item % f.channels, [&](Index frame, Index plane) {
      if (frame >= 0) add_to(clips + frame, windows + plane, f.pixels);
    });
  });
}

template void gather_frames<kLanes>(const Framing&, const float*, float*, int);
template void overlap_frames<kLanes>(const Framing&, const float*, float*, int);

}  // namespace dudley::cpu
