#include "base/copy.h"

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/ranges.h"

namespace ctxmem {

void Copier::scatter(std::span<const Bytes> sources, std::span<const Bytes> targets) {
  RangeCursor from(sources);
  RangeCursor to(targets);
  const bool streaming = to.left() >= kStreamingBatch;
  Copier copier;
  while (to.left() > 0) {
    const size_t size = std::min(to.front().size(), from.front().size());
    const std::byte* const source = from.take_front(size).data();
    copier.copy(to.take_front(size).data(), source, size, streaming, from.front().data());
  }
}

#ifdef __x86_64__
namespace {

constexpr size_t kLine = 64;
constexpr size_t kGroup = 4 * kLine;

// The hardware's prefetcher starts afresh at each page and each piece.
constexpr size_t kPrefetchAhead = 2 * kKiB;

inline void prefetch(const std::byte* from, size_t at, size_t size, const std::byte* next) {
  const size_t ahead = at + kPrefetchAhead;
  __builtin_prefetch(
      pointer_at(ahead < size ? address_of(from) + ahead : address_of(next) + (ahead - size)));
}

__attribute__((target("avx512f"))) void stream_avx512(std::byte* to, const std::byte* from,
                                                      size_t size, const std::byte* next) {
  for (size_t at = 0; at < size; at += kLine) {
    prefetch(from, at, size, next);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

// A core of the Skylake family keeps only a few streaming stores in flight, but has a separate
// queue for ordinary stores. Copying half of the bytes with each kind is a sixth faster there than
// using either alone.
__attribute__((target("avx512f"))) void stream_half(std::byte* to, const std::byte* from,
                                                    size_t size, const std::byte* next) {
  const size_t half = size / 2;
  for (size_t at = 0; at < half; at += kLine) {
    prefetch(from, at, half, next);
    prefetch(from + half, at, half, pointer_at(address_of(next) + half));
    prefetch(to, at, half, to + size);
    _mm512_store_si512(to + at, _mm512_loadu_si512(from + at));
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + half + at),
                        _mm512_loadu_si512(from + half + at));
  }
}

// A load stalls behind a store to the same offset in another page, which happens when the target
// lies just ahead of its source within a page. On Zen 2, loading a whole group first is seven times
// faster in that case.
void stream_sse2(std::byte* to, const std::byte* from, size_t size, const std::byte* next) {
  constexpr size_t kVectors = kGroup / sizeof(__m128i);
  for (size_t at = 0; at < size; at += kGroup) {
    for (size_t line = 0; line < kGroup; line += kLine) prefetch(from, at + line, size, next);
    __m128i group[kVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops its alignment
    const auto* source = reinterpret_cast<const __m128i*>(from + at);
    auto* target = reinterpret_cast<__m128i*>(to + at);
#pragma GCC unroll 16
    for (size_t i = 0; i < kVectors; ++i) group[i] = _mm_loadu_si128(source + i);
#pragma GCC unroll 16
    for (size_t i = 0; i < kVectors; ++i) _mm_stream_si128(target + i, group[i]);
  }
}

// Prefetching into the next piece hides the start of each, which memcpy cannot do.
__attribute__((target("avx2"))) void copy_avx2(std::byte* to, const std::byte* from, size_t size,
                                               const std::byte* next) {
  for (size_t at = 0; at < size; at += kLine) {
    prefetch(from, at, size, next);
    const auto* source = reinterpret_cast<const __m256i*>(from + at);
    auto* target = reinterpret_cast<__m256i*>(to + at);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_storeu_si256(target, low);
    _mm256_storeu_si256(target + 1, high);
  }
}

auto best_stream() {
  if (!__builtin_cpu_supports("avx512f")) return stream_sse2;
  const bool skylake = __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
                       __builtin_cpu_is("cooperlake");
  return skylake ? stream_half : stream_avx512;
}

}  // namespace

Copier::~Copier() {
  if (streamed_) _mm_sfence();
}

void Copier::copy(std::byte* to, const std::byte* from, size_t size, bool streaming,
                  const std::byte* next) {
  static const auto kStream = best_stream();
  if (!streaming || size < kGroup) {
    std::memcpy(to, from, size);
    return;
  }
  const size_t head = round_up(address_of(to), kLine) - address_of(to);
  const size_t body = round_down(size - head, kGroup);
  std::memcpy(to, from, head);
  kStream(to + head, from + head, body, next != nullptr ? next : from + size);
  std::memcpy(to + head + body, from + head + body, size - head - body);
  streamed_ = true;
}

void Copier::gather(std::byte* to, std::span<const Bytes> sources) {
  static const bool kHasAvx2 = __builtin_cpu_supports("avx2");
  for (size_t i = 0; i < sources.size(); to += sources[i++].size()) {
    const Bytes from = sources[i];
    const std::byte* next =
        i + 1 < sources.size() ? sources[i + 1].data() : std::to_address(from.end());
    const size_t body = kHasAvx2 ? round_down(from.size(), kLine) : 0;
    if (body > 0) copy_avx2(to, from.data(), body, next);
    std::ranges::copy(from.subspan(body), to + body);
  }
}
#else
// Arm cores switch to write streaming by themselves when they see whole lines being written.
Copier::~Copier() = default;

void Copier::copy(std::byte* to, const std::byte* from, size_t size, bool streaming,
                  const std::byte* /*next*/) {
  std::memcpy(to, from, size);
  streamed_ |= streaming;
}

void Copier::gather(std::byte* to, std::span<const Bytes> sources) {
  for (const Bytes from : sources) to = std::ranges::copy(from, to).out;
}
#endif

}  // namespace ctxmem
