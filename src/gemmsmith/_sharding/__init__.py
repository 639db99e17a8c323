"""Products of DTensors. Importing a module of this package imports `torch.distributed.tensor` or Dynamo.

The epilogue is traced at the whole tensors' shapes. An axis of `acc` may stay sharded if no element of the program
meets one of another shard (follow.py). That and the operands' placements decide what is moved (layout.py). The program
is then written again at this rank's sizes (local.py), and is the epilogue of an ordinary call (product.py).
"""
