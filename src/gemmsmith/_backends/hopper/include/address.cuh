// What generated addresses are made of.
#pragma once
#include "ptx.cuh"

// Stands in for a pointer to a tensor whose elements are their own positions.
struct Counting {
  int position = 0;

  DEVICE Counting operator+(i64 distance) const { return {position + int(distance)}; }
  DEVICE int operator[](i64 distance) const { return position + int(distance); }
  DEVICE int operator*() const { return position; }
};

// The row of a table that an id names. An id outside the table stops the kernel, as it stops PyTorch's.
template <bool Wraps>
DEVICE i64 table_row(i64 id, i64 size) {
  if (Wraps && id < 0) id += size;
  if (u64(id) < u64(size)) return id;
  trap();
  return 0;
}
