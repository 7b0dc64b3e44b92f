// How Python hands the kernels their arguments. A pointer comes as an address, a tensor or None,
// and a struct as the tuple of its members, so that a replayed launch builds no objects.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <tuple>
#include <type_traits>

namespace dudley {

struct Pointer {
  std::uintptr_t address;

  operator std::uintptr_t() const { return address; }
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

// The caster of a struct whose members are made from these.
template <class Struct, class... Members>
struct FromTuple {
  PYBIND11_TYPE_CASTER(Struct, pybind11::detail::const_name("tuple"));

  bool load(pybind11::handle given, bool converts) {
    pybind11::detail::make_caster<std::tuple<Members...>> members;
    if (!members.load(given, converts)) return false;
    value = std::apply([](auto... each) { return Struct{each...}; },
                       std::tuple<Members...>(std::move(members)));
    return true;
  }
};

// `kernel` with a `Pointer` for each of its pointers, run without the GIL.
template <class... Arguments>
auto callable(void (*kernel)(Arguments...)) {
  return [kernel](std::conditional_t<std::is_pointer_v<Arguments>, Pointer, Arguments>... given) {
    const pybind11::gil_scoped_release released;
    kernel(given...);
  };
}

}  // namespace dudley

template <>
struct pybind11::detail::type_caster<dudley::Pointer> {
  PYBIND11_TYPE_CASTER(dudley::Pointer, const_name("Tensor | int | None"));

  bool load(handle given, bool) {
    if (given.is_none()) {
      value.address = 0;
    } else if (PyLong_Check(given.ptr())) {
      value.address = given.cast<std::uintptr_t>();
    } else {
      value.address = given.attr("data_ptr")().cast<std::uintptr_t>();
    }
    return true;
  }
};

// Its arguments are the struct, and what its members are made from.
#define DUDLEY_FROM_TUPLE(Struct, ...) \
  template <>                          \
  struct pybind11::detail::type_caster<Struct> : dudley::FromTuple<Struct, __VA_ARGS__> {}
