// Several unrelated products in one launch. Each *member* has the argument that its own kernel would take.
#pragma once
#include "types.cuh"

// Jobs of one member that follow one another in the list's order. The member's own number for a job is `shift` less.
struct Run { u32 end, member, shift; };

// It stays in parameter space, where the copy engine finds the members' maps: take references to it, never copies.
template <class Member>
struct List {
  Member members[CAPACITY];
  u32 jobs;
  Run runs[2 * CAPACITY];

  // Searches on from a run that has no later job.
  DEVICE u32 run_of(u32 job, u32 run = 0) const {
#pragma unroll 1
    while (job >= runs[run].end) ++run;
    return run;
  }
};
