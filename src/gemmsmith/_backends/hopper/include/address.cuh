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

// Stands in for a pointer to each row's group: the first whose offset lies past the row, or else -1.
template <class Offset>
struct GroupIds {
  const Offset* offsets;
  int groups, row;

  DEVICE GroupIds operator+(i64 distance) const { return {offsets, groups, row + int(distance)}; }
  DEVICE int operator[](i64 distance) const { return *(*this + distance); }

  DEVICE int operator*() const {
    int found = -1;
#pragma unroll 8
    for (int group = groups - 1; group >= 0; --group) found = offsets[group] > row ? group : found;
    return found;
  }
};

template <class Offset>
DEVICE GroupIds<Offset> group_ids(const Offset* offsets, int groups) { return {offsets, groups, 0}; }

// The row of a table that an id names. An id outside the table stops the kernel, as it stops PyTorch's.
template <bool Wraps>
DEVICE i64 table_row(i64 id, i64 size) {
  if (Wraps && id < 0) id += size;
  if (u64(id) < u64(size)) return id;
  trap();
  return 0;
}
