// Arithmetic on vectors of floats or doubles, of whatever width the instruction set has.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include "instructions.h"

// Unrolling is what keeps a small array of vectors in registers.
#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE __attribute__((always_inline)) inline

namespace jaxgmm {

constexpr int kLineBytes = 64;

// A row's position in its tile.
using Position = uint16_t;

inline int64_t CeilDivide(int64_t count, int64_t step) { return (count + step - 1) / step; }
inline int64_t RoundUp(int64_t count, int64_t step) { return CeilDivide(count, step) * step; }

template <typename T>
struct Lanes {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  static constexpr int kStrip = 4 * kLanes;  // rows that are worked on together
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr T kMost = std::numeric_limits<T>::max(), kInfinity = std::numeric_limits<T>::infinity();
  using Whole = std::conditional_t<kSingle, int32_t, int64_t>;
  using Vec = std::conditional_t<kSingle, Floats, Doubles>;
  typedef Whole Bits __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));

  static Vec Splat(T value) { return value - Vec{}; }
  static Vec Load(const T* from) { return *reinterpret_cast<const Unaligned*>(from); }
  static void Store(T* to, Vec value) { *reinterpret_cast<Unaligned*>(to) = value; }
  static Vec Keep(Bits mask, Vec value) { return Vec(mask & Bits(value)); }

  // The mask of the first `count` lanes.
  static Bits First(int64_t count) {
    return ByLane<Bits>([](int lane) { return lane; }) < Whole(count);
  }

  static Vec Gather(const T* from, const Position* positions) {
    return ByLane<Vec>([&](int lane) { return from[positions[lane]]; });
  }

  static void StoreFirst(T* to, Vec value, int64_t count) {
    for (int lane = 0; lane < std::min<int64_t>(count, kLanes); ++lane) to[lane] = value[lane];
  }

  // Long sums are kept in double precision.
  static void AddTo(double* total, Vec value) {
    typedef double Widened __attribute__((vector_size(kLanes * sizeof(double))));
    const Widened widened = __builtin_convertvector(value, Widened);
    using Wide = Lanes<double>;
    UNROLLED for (int lane = 0; lane < kLanes; lane += Wide::kLanes)
      Wide::Store(total + lane,
                  Wide::Load(total + lane) + Wide::Load(reinterpret_cast<const double*>(&widened) + lane));
  }

  // Adding this to a small number rounds it to an integer, and leaves that in the low bits.
  static constexpr T kRounder = T(3ll << (kMantissa - 1));

  // 2^x in place for x <= 0, to about an ulp. NaN stays NaN; results stop well short of the subnormals.
  // Several vectors go in step, to hide the latency of the series.
  template <int kCount>
  INLINE static void Exp2(Vec* x) {
    // Both interpolate 2^f at Chebyshev's nodes on [-1/2, 1/2].
    static constexpr float kSingleTerms[] = {
        1.5461445e-4f, 1.3400428e-3f, 9.6180567e-3f, 5.5503272e-2f, 2.4022651e-1f, 6.9314721e-1f, 1};
    static constexpr double kDoubleTerms[] = {
        4.4558179083360645e-10, 7.074194297288521e-09,  1.0178057087733941e-07, 1.3215432535912375e-06,
        1.5252733841556773e-05, 0.00015403530463724353, 0.001333355814640647,   0.009618129107587256,
        0.055504108664821625,   0.24022650695910158,    0.6931471805599453,     1.0};
    const auto term = [](int n) { return Splat(kSingle ? kSingleTerms[n] : kDoubleTerms[n]); };
    const Vec rounder = Splat(kRounder + (std::numeric_limits<T>::max_exponent - 1));
    Vec f[kCount], series[kCount];
    UNROLLED for (int v = 0; v < kCount; ++v) {
      const Vec clipped = Max(Splat(kSingle ? -100 : -900), x[v]);
      x[v] = clipped + rounder, f[v] = clipped - (x[v] - rounder), series[v] = term(0);
    }
    constexpr int kTerms = kSingle ? std::size(kSingleTerms) : std::size(kDoubleTerms);
    UNROLLED for (int n = 1; n < kTerms; ++n)
      UNROLLED for (int v = 0; v < kCount; ++v) series[v] = Fma(series[v], f[v], term(n));
    UNROLLED for (int v = 0; v < kCount; ++v) x[v] = series[v] * Vec(Bits(x[v]) << kMantissa);
  }

  // log2(x) for positive, normal x, from the series of atanh. NaN stays NaN.
  static Vec Log2(Vec x) {
    const Bits exponent = (Bits(x) - Bits(Splat(0.7071067811865476))) >> kMantissa;
    const Vec mantissa = Vec(Bits(x) - (exponent << kMantissa));
    const Vec t = (mantissa - 1) / (mantissa + 1);
    Vec series = {};
    for (int n = kSingle ? 9 : 21; n > 0; n -= 2) series = Fma(series, t * t, Splat(T(1) / n));
    const Vec whole = Vec(Bits(Splat(kRounder)) + exponent) - kRounder;
    return Vec(Bits(Fma(series * t, Splat(2.8853900817779268), whole)) | (x != x));
  }

  template <int kBlock = kLanes / 2>
  static T SumOfLanes(Vec v) {
    if constexpr (kBlock == 0) return v[0];
    else return SumOfLanes<kBlock / 2>(v + Alternate<kBlock, 1>(v, v));
  }

  // Lane i is the sum of the lanes of v[i]. It spoils them.
  template <int kBlock = kLanes / 2>
  INLINE static Vec SumOfEach(Vec* v) {
    UNROLLED for (int i = 0; i < kBlock; ++i)
      v[i] = Alternate<kBlock, 0>(v[i], v[i + kBlock]) + Alternate<kBlock, 1>(v[i], v[i + kBlock]);
    if constexpr (kBlock == 1) return v[0];
    else return SumOfEach<kBlock / 2>(v);
  }

  // Of a square of kLanes vectors, in place.
  template <int kBlock = kLanes / 2>
  INLINE static void Transpose(Vec* v) {
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      if (i & kBlock) continue;
      const Vec a = v[i], b = v[i + kBlock];
      v[i] = Alternate<kBlock, 0>(a, b), v[i + kBlock] = Alternate<kBlock, 1>(a, b);
    }
    if constexpr (kBlock > 1) Transpose<kBlock / 2>(v);
  }

  // Turns kRows rows of `width` numbers into as many columns, each kRows long.
  template <int kRows = kStrip>
  static void ToColumns(const T* rows, int64_t stride, int64_t width, T* columns) {
    for (int row = 0; row < kRows; row += kLanes)
      for (int64_t d = 0; d < width; d += kLanes) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = Load(rows + (row + i) * stride + d);
        Transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) Store(columns + (d + i) * kRows + row, square[i]);
      }
  }

 private:
  using EachLane = std::make_integer_sequence<int, kLanes>;

  template <typename Result, typename Value>
  INLINE static Result ByLane(Value value) {
    return ByLane<Result>(value, EachLane());
  }

  template <typename Result, typename Value, int... kLane>
  INLINE static Result ByLane(Value value, std::integer_sequence<int, kLane...>) {
    return Result{value(kLane)...};
  }

  // The even blocks of lanes, or the odd ones, of a and b by turns.
  template <int kBlock, int kOdd>
  INLINE static Vec Alternate(Vec a, Vec b) {
    return Alternate<kBlock, kOdd>(a, b, EachLane());
  }

  template <int kBlock, int kOdd, int... kLane>
  INLINE static Vec Alternate(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kLane + (kLane & kBlock ? kLanes - kBlock : 0) + kOdd * kBlock...);
#else
    return __builtin_shuffle(a, b, Bits{kLane + (kLane & kBlock ? kLanes - kBlock : 0) + kOdd * kBlock...});
#endif
  }
};

// Brings the names above into a template on T.
#define USING_LANES                             \
  using L = Lanes<T>;                           \
  using Vec [[maybe_unused]] = typename L::Vec; \
  [[maybe_unused]] static constexpr int kLanes = L::kLanes, kStrip = L::kStrip

// Calls body(std::integral_constant<int, count>), for a count from 1 to kMost.
template <int kMost, typename Body>
INLINE void WithConstant(int64_t count, Body body) {
  if (kMost == 1 || count == kMost) body(std::integral_constant<int, kMost>());
  else if constexpr (kMost > 1) WithConstant<kMost - 1>(count, body);
}

// Memory that begins on a cache line, and is not initialised unless a value is given.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0) : memory_(size ? new char[size * sizeof(T) + kLineBytes] : nullptr) {
    data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_.get()) + kLineBytes - 1) / kLineBytes *
                                 kLineBytes);
  }
  Buffer(int64_t size, T value) : Buffer(size) { std::fill_n(data_, size, value); }

  operator T*() const { return data_; }

 private:
  std::unique_ptr<char[]> memory_;
  T* data_;
};

// For each 8-bit mask, the positions of its set bits.
constexpr auto kSetBits = [] {
  std::array<std::array<Position, 8>, 256> table{};
  for (int mask = 0; mask < 256; ++mask)
    for (int bit = 0, found = 0; bit < 8; ++bit)
      if (mask >> bit & 1) table[mask][found++] = bit;
  return table;
}();

// Lists first + i for each set bit i, and returns the list's end. It writes up to 8 entries beyond that.
template <int kBits>
INLINE Position* ListSetBits(uint64_t bits, Position first, Position* list) {
  typedef Position Eight __attribute__((vector_size(8 * sizeof(Position)), aligned(sizeof(Position))));
  const Eight firsts = Eight{} + first;
  UNROLLED for (Position bit = 0; bit < kBits; bit += 8) {
    const unsigned byte = bits >> bit & 255;
    *reinterpret_cast<Eight*>(list) = *reinterpret_cast<const Eight*>(kSetBits[byte].data()) + firsts + bit;
    list += __builtin_popcount(byte);
  }
  return list;
}

}  // namespace jaxgmm
