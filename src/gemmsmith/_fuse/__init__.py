"""The `torch.compile` back end, which finds epilogues in a model that has none.

It is Inductor with one more pass, over the forward graph and the backward one (backend.py). The pass predicts what
Inductor would store (flow.py), grows a region around each product or pair of products (regions.py), writes that down as
an epilogue (written.py), asks the planner and the cost model about it (estimate.py), and keeps those that gain
(choose.py).
"""
