"""Ops across the components of a parallel device."""

from eagre.engine.transforms.parallel.collectives import all_gather, all_reduce, broadcast, permute, reduce_scatter

__all__ = ["all_gather", "all_reduce", "broadcast", "permute", "reduce_scatter"]
