import itertools

import numpy as np

import lvdask as lv
from lvdask.surfaces.cases import triangulate_case
from tests.surfaces.reference import find_boundary_edges, to_dataarray


def test_each_case_uses_exactly_its_crossed_edges():
    for case in range(256):
        inside = np.array([case >> k & 1 for k in range(8)]).reshape(2, 2, 2)
        crossed = {
            (tuple(corner.tolist()), axis)
            for axis in range(3)
            for corner in np.argwhere(np.diff(inside, axis=axis))
        }
        assert {edge for triangle in triangulate_case(case) for edge in triangle} == crossed


def test_every_pair_of_adjacent_cases_is_watertight():
    pairs = np.array(list(itertools.product([0, 1], repeat=12)), np.uint8).reshape(64, 64, 2, 2, 3)
    padded = np.pad(pairs, [(0, 0), (0, 0), (1, 0), (1, 0), (0, 0)]).transpose(0, 2, 1, 3, 4)
    values = np.pad(padded.reshape(192, 192, 3), 1)
    for axis in range(3):
        faces = lv.isosurface(to_dataarray(np.moveaxis(values, 2, axis)), 0.5).compute()["faces"]
        assert len(faces) > 50_000
        assert len(find_boundary_edges(faces)) == 0
