"""Rules that spell composite ATen ops with views, cat, pointwise ops, "reduce" and "iota"."""
