// Shares independent items of work among the threads of the process's OpenMP pool.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "pages.h"
#include "simd.h"

namespace dudley::cpu {
namespace {

constexpr int kMaxWorkers = 256;
constexpr Index kMaxSplits = 16;  // of a weight gradient's sum

// Calls work(item, buffers), where each worker has one buffer of each size, in floats.
template <int kSlots, class Work>
void share(Index items, int threads, const Index (&sizes)[kSlots], Work work) {
  const int workers = most(1, least(least(threads, kMaxWorkers), items));
  // Before the threads start, because an exception cannot leave them.
  float* buffers[kMaxWorkers][kSlots];
  for (int worker = 0; worker < workers; ++worker) {
    for (int slot = 0; slot < kSlots; ++slot)
      buffers[worker][slot] = scratch(worker, slot, sizes[slot]);
  }
  // Each worker starts on its own stretch, and then helps the others. From layer to layer it so
  // meets the same samples, which matters where cores do not share a cache.
  struct alignas(64) Stretch {
    Index next, end;
  } stretches[kMaxWorkers];
  for (int worker = 0; worker < workers; ++worker) {
    stretches[worker] = {items * worker / workers, items * (worker + 1) / workers};
  }
#ifdef _OPENMP
  // Always the whole pool: GNU OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads) if (workers > 1)
  if (const int worker = omp_get_thread_num(); worker < workers)
#else
  const int worker = 0;
#endif
  {
    for (int turn = 0; turn < workers; ++turn) {
      Stretch& stretch = stretches[(worker + turn) % workers];
      while (__atomic_load_n(&stretch.next, __ATOMIC_RELAXED) < stretch.end) {
        const Index item = __atomic_fetch_add(&stretch.next, 1, __ATOMIC_RELAXED);
        if (item < stretch.end) work(item, buffers[worker]);
      }
    }
  }
}

template <class Work>
void share(Index items, int threads, Work work) {
  const Index no_buffers[] = {0};
  share(items, threads, no_buffers, [&](Index item, float**) { work(item); });
}

constexpr Index kItemFloats = 1 << 15;  // less is not worth another thread

// Calls work(index) for each of `count` vectors, which cost `floats` each.
template <class Work>
void share_vectors(Index count, Index floats, int threads, Work work) {
  const Index step = ceil_div(kItemFloats, floats);
  share(ceil_div(count, step), threads, [&](Index item) {
    for (Index k = item * step; k < least(count, (item + 1) * step); ++k) work(k);
  });
}

// Working memory that all the workers of a call read.
enum class Shared { kFilters, kRows, kFlags, kRepeats, kLabels, kWindows, kExamples, kMirrored };

template <class T = float>
T* shared_scratch(Shared slot, Index count) {
  return reinterpret_cast<T*>(scratch(-1, int(slot), ceil_div(count * sizeof(T), sizeof(float))));
}

// A table that a call builds before its threads start.
template <class T>
class List {
 public:
  explicit List(Index room) : items_(new T[room]) {}
  List(const List&) = delete;
  ~List() { delete[] items_; }

  void add(T item) { items_[count_++] = item; }
  Index size() const { return count_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + count_; }
  const T& operator[](Index index) const { return items_[index]; }

 private:
  T* const items_;
  Index count_ = 0;
};

// Into how many pieces to cut each of `items`, at most `limit`, to keep all threads busy.
Index pieces_for(Index items, int threads, Index limit) {
  Index pieces = 1;
  while (pieces < limit && items * pieces < 4 * threads && items * pieces % threads) ++pieces;
  return pieces;
}

}  // namespace
}  // namespace dudley::cpu
