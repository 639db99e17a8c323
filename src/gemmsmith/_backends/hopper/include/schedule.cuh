// Which jobs a cluster does. A job is a cluster of tiles, or else one share of their sums.
#pragma once
#include "geometry.cuh"

// The tiles of a batch of equal products, dealt to the clusters in turn.
struct DenseSchedule {
  const Shape& shape;
  u32 index = blockIdx.x / CLUSTER;

  DEVICE bool done() const { return index >= shape.jobs; }
  DEVICE void advance() { index += gridDim.x / CLUSTER; }

  DEVICE bool is_split() const { return SPLIT && index >= shape.unsplit; }
  DEVICE u32 split_tile() const { return shape.splits.quotient(index - shape.unsplit); }
  DEVICE u32 share() const { return shape.splits.remainder(index - shape.unsplit); }
  // The last share gathers the others, and runs the epilogue.
  DEVICE bool finishes() const { return !is_split() || share() == shape.splits.value - 1; }

  DEVICE Tile tile() const { return locate_tile(shape, is_split() ? shape.unsplit + split_tile() : index, blockIdx.x % CLUSTER); }
  DEVICE Terms terms() const { return {}; }  // only a ragged depth needs them
  DEVICE int start_of(u32 share) const { return share * shape.share_depth + min(share, shape.deeper_shares); }
  DEVICE int start() const { return is_split() ? start_of(share()) : 0; }
  DEVICE int depth() const { return (finishes() ? shape.depth : start_of(share() + 1)) - start(); }
};
