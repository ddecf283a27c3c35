// A C entry point to the allocator inside the installed TensorFlow wheel, for comparison.
#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "xla/tsl/framework/bfc_allocator.h"

namespace {
constexpr int64_t kFirstAddress = int64_t{1} << 44;

// Addresses with nothing behind them, end to end. It refuses to hold more than `capacity`.
struct BareAddresses : tsl::SubAllocator {
  BareAddresses(size_t capacity, bool coalesces)
      : SubAllocator({}, {}), room(capacity), coalesces(coalesces) {}

  void* Alloc(size_t, size_t size, size_t* granted) override {
    if (size > room) return nullptr;
    room -= size;
    end += *granted = size;
    return reinterpret_cast<void*>(end - size);
  }
  void Free(void*, size_t size) override { room += size; }
  bool SupportsCoalescing() const override { return coalesces; }

  size_t room;
  bool coalesces;
  int64_t end = kFirstAddress;
};
}  // namespace

struct Settings {
  int64_t limit, capacity, growth, collect_garbage, coalesces;
  double fragmentation_fraction;
};

// Events are those of snugfit's Trace. Fills in `offsets`, and returns the seconds taken.
extern "C" double play(const Settings* settings, const int64_t* events, int64_t event_count,
                       const int64_t* sizes, int64_t* offsets) {
  tsl::BFCAllocator::Options options;
  options.allow_growth = settings->growth;
  options.garbage_collection = settings->collect_garbage;
  options.fragmentation_fraction = settings->fragmentation_fraction;
  options.allow_retry_on_failure = false;
  tsl::BFCAllocator allocator(
      std::make_unique<BareAddresses>(settings->capacity, settings->coalesces), settings->limit,
      "peer", options);
  // A fixed pool fills a table for its whole region once, which would swamp a short trace.
  if (!settings->growth) allocator.DeallocateRaw(allocator.AllocateRaw(64, 1));

  const auto began = std::chrono::steady_clock::now();
  for (const int64_t* event = events; event < events + event_count; ++event) {
    if (*event >= 0) {
      void* address = allocator.AllocateRaw(64, sizes[*event]);
      offsets[*event] = address ? reinterpret_cast<int64_t>(address) - kFirstAddress : -1;
    } else if (offsets[~*event] >= 0) {
      allocator.DeallocateRaw(reinterpret_cast<void*>(offsets[~*event] + kFirstAddress));
    }
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}
