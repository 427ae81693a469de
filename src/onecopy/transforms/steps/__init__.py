"""The steps that are fused. `known.py` lists them, and docs/fuse.md says how to add one."""
