// Several unrelated products in one launch. Each *member* has the argument that its own kernel would take.
#pragma once
#include "types.cuh"

// It stays in parameter space, where the copy engine finds the members' maps: take references to it, never copies.
template <class Member>
struct List {
  Member members[CAPACITY];
  u32 jobs;
  u32 bounds[CAPACITY + 1];  // member i has the jobs from bounds[i] up to bounds[i + 1]

  // Searches on from a member that has no later job.
  DEVICE u32 owner(u32 job, u32 member = 0) const {
#pragma unroll 1
    while (job >= bounds[member + 1]) ++member;
    return member;
  }
};
