"""Samplers, and the loader with its plan of fused steps."""
