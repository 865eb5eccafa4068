"""Seeded synthetic data with known features, for examples and tests."""

from lvdask.datasets.particles import halos
from lvdask.datasets.shapes import scattered_solids, solids
from lvdask.datasets.volumes import abc_flow, materials, ocean

__all__ = ["abc_flow", "halos", "materials", "ocean", "scattered_solids", "solids"]
