"""The search over partitions of the local atoms. Private: `torch_spahm.fuse` is its front door.

It is written once, for the two kinds of array that `arrays` describes.
"""
