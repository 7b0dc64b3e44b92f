// Python's view of channelwise.h.
#pragma once

#include "../passing.h"
#include "channelwise.h"

DUDLEY_FROM_TUPLE(dudley::cpu::ResampledAxis, std::int64_t, std::int64_t, std::int64_t,
                  std::int64_t, std::int64_t, std::int64_t);
DUDLEY_FROM_TUPLE(dudley::cpu::Resampling, std::int64_t, std::int64_t, dudley::cpu::ResampledAxis,
                  dudley::cpu::ResampledAxis, bool, bool, bool, bool);
DUDLEY_FROM_TUPLE(dudley::cpu::Taps, dudley::Pointer, std::int64_t, std::int64_t, std::int64_t);
DUDLEY_FROM_TUPLE(dudley::cpu::Modulation, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                  bool, float, float);
DUDLEY_FROM_TUPLE(dudley::cpu::Modulators, dudley::Pointer, dudley::Pointer, dudley::Pointer);
DUDLEY_FROM_TUPLE(dudley::cpu::Demodulation, std::int64_t, std::int64_t, std::int64_t,
                  std::int64_t);
DUDLEY_FROM_TUPLE(dudley::cpu::Framing, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                  std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t);

namespace dudley::cpu {

template <int kWidth>
void add_channelwise(pybind11::dict& builds, const char* name) {
  if (!builds.contains(name)) return;
  pybind11::module_(builds[name])
      .def("resample", callable(resample<kWidth>))
      .def("modulate", callable(modulate<kWidth>))
      .def("modulate_backward", callable(modulate_backward<kWidth>))
      .def("demodulate", callable(demodulate<kWidth>))
      .def("demodulate_backward", callable(demodulate_backward<kWidth>))
      .def("elu", callable(elu<kWidth>))
      .def("tanh", callable(tanh<kWidth>))
      .def("gather_frames", callable(gather_frames<kWidth>))
      .def("overlap_frames", callable(overlap_frames<kWidth>));
}

inline void add_channelwise(pybind11::dict& builds) {
  add_channelwise<4>(builds, "portable");
#ifdef DUDLEY_X86
  add_channelwise<8>(builds, "AVX2");
  add_channelwise<16>(builds, "AVX-512");
#endif
}

}  // namespace dudley::cpu
