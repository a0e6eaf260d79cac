"""The search over partitions of the local atoms. Private: `torch_spahm.fuse` is its front door.

Statistics and gains are float64 tensors on the working device. Labels and counts are NumPy arrays
on the host, where the solver and the bookkeeping run.
"""
