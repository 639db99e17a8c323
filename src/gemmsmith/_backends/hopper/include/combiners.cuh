// How the terms of a reduction are combined. Merging commutes, so lanes that swap states end with the same one.
#pragma once
#include "math.cuh"

// For those whose running state is just a value.
template <class Self, class T>
struct Combiner {
  using Value = T;
  using State = T;

  DEVICE static State lift(Value value) { return value; }
  DEVICE static Value result(State state) { return state; }

  // Merges as a tree, whose branches do not wait for one another.
  template <int Count>
  DEVICE static State add(State state, Value (&values)[Count]) {
#pragma unroll
    for (int width = 1; width < Count; width *= 2)
#pragma unroll
      for (int i = 0; i + width < Count; i += 2 * width) values[i] = Self::merge(values[i], values[i + width]);
    return Self::merge(state, values[0]);
  }
};

template <class T>
DEVICE T highest() {
  if constexpr (is_same<T, float>) return math::infinity();
  else return T(~0ull >> (65 - 8 * sizeof(T)));
}

// Signed overflow is undefined in C++, and wraps in PyTorch.
template <class T>
struct Sum : Combiner<Sum<T>, T> {
  DEVICE static T identity() { return 0; }
  DEVICE static T merge(T x, T y) {
    if constexpr (is_same<T, float>) return x + y;
    else return T(u64(x) + u64(y));
  }
};

template <class T>
struct Prod : Combiner<Prod<T>, T> {
  DEVICE static T identity() { return 1; }
  DEVICE static T merge(T x, T y) {
    if constexpr (is_same<T, float>) return x * y;
    else return T(u64(x) * u64(y));
  }
};

template <class T>
struct Max : Combiner<Max<T>, T> {
  DEVICE static T identity() { return -highest<T>() - 1; }
  DEVICE static T merge(T x, T y) {
    if constexpr (is_same<T, float>) return math::max_or_nan(x, y);
    else return x > y ? x : y;
  }
};

template <class T>
struct Min : Combiner<Min<T>, T> {
  DEVICE static T identity() { return highest<T>(); }
  DEVICE static T merge(T x, T y) {
    if constexpr (is_same<T, float>) return math::min_or_nan(x, y);
    else return x < y ? x : y;
  }
};

template <class T>
struct LogSumExp {
  using Value = float;
  struct alignas(8) State { float peak, sum; };  // of exp(term - peak)

  DEVICE static float identity() { return -math::infinity(); }
  DEVICE static State lift(float value) { return {value, 1.0f}; }
  DEVICE static float result(State state) { return state.peak + logf(state.sum); }

  // An infinite peak would give inf - inf.
  DEVICE static float base(float peak) { return fabsf(peak) == math::infinity() ? 0.0f : peak; }
  // Terms far below the peak hardly count, so the hardware's exp2 is good to the last bits of the result.
  DEVICE static float weight(float value, float base) { return math::exp<Accuracy::fast>(value - base); }

  DEVICE static State merge(State x, State y) {
    const float peak = math::max_or_nan(x.peak, y.peak);
    return {peak, x.sum * weight(x.peak, base(peak)) + y.sum * weight(y.peak, base(peak))};
  }

  template <int Count>
  DEVICE static State add(State state, float (&values)[Count]) {
    float peak = state.peak;
#pragma unroll
    for (int i = 0; i < Count; ++i) peak = math::max_or_nan(peak, values[i]);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = weight(values[i], base(peak));
    return {peak, Sum<float>::add(state.sum * weight(state.peak, base(peak)), values)};
  }
};
