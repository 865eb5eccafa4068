"""Unoptimised reference marching cubes, mesh measurements and test volumes."""

import collections
import itertools

import numpy as np
import xarray as xr
from hypothesis import strategies as st

from lvdask.surfaces.cases import triangulate_case


def run_marching_cubes(values, level):
    """Return the vertices (as fractional indices) and the faces, cell by cell."""
    values, faces = values.astype(float), []
    for cell in itertools.product(*(range(n - 1) for n in values.shape)):
        corners = values[tuple(slice(k, k + 2) for k in cell)].ravel()
        if np.isfinite(corners).all():
            case = sum(1 << k for k in range(8) if corners[k] >= level)
            for triangle in triangulate_case(case):
                faces.append([(*np.add(cell, corner).tolist(), axis) for corner, axis in triangle])
    edges = sorted({edge for face in faces for edge in face})
    vertices = np.array([edge[:3] for edge in edges], float).reshape(-1, 3)
    for vertex, (*point, axis) in zip(vertices, edges, strict=True):
        a, b = values[tuple(point)], values[tuple(point + np.eye(3, dtype=int)[axis])]
        vertex[axis] += (level - a) / (b - a)
    indices = {edge: k for k, edge in enumerate(edges)}
    return vertices, np.array([[indices[edge] for edge in face] for face in faces]).reshape(-1, 3)


def find_boundary_edges(faces):
    """Return the directed edges that have no opposite, and check that none is used twice."""
    edges = collections.Counter(
        map(tuple, np.asarray(faces)[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).tolist())
    )
    assert max(edges.values(), default=1) == 1
    return np.array([edge for edge in edges if edge[::-1] not in edges], int).reshape(-1, 2)


def compute_face_vectors(mesh):
    a, b, c = mesh["vertices"].values[mesh["faces"].values].transpose(1, 0, 2)
    return np.cross(b - a, c - a) / 2


def compute_area(mesh):
    return np.linalg.norm(compute_face_vectors(mesh), axis=1).sum()


def compute_signed_volume(mesh):
    vertices = mesh["vertices"].values
    corners = vertices[mesh["faces"].values[:, 0]] - vertices.mean(axis=0)
    return (compute_face_vectors(mesh) * corners).sum() / 3


def to_dataarray(values):
    return xr.DataArray(values, dims=("x", "y", "z"), name="v")


def create_ball(n=24, **coords):
    """Return minus the distance from the origin, on even axes from -1 to 1 unless given."""
    grid = xr.Dataset(coords={dim: coords.get(dim, np.linspace(-1, 1, n)) for dim in "zyx"})
    return -np.sqrt(grid.z**2 + grid.y**2 + grid.x**2).rename("ball")


@st.composite
def draw_chunks(draw, shape):
    """Draw chunks, empty and thin ones among them."""
    cuts = [sorted(draw(st.lists(st.integers(0, n), max_size=2))) for n in shape]
    return tuple(tuple(np.diff([0, *c, n]).tolist()) for c, n in zip(cuts, shape, strict=True))


@st.composite
def draw_volumes(draw, gaps=True):
    """Draw values from 0 to 4, some with rows longer than two words of bits, and chunks."""
    shape = [draw(st.integers(2, 6)), draw(st.integers(2, 6))]
    shape.append(draw(st.sampled_from([2, 3, 7, 63, 64, 65, 130])))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    values = (rng.random(shape) * 4).astype(draw(st.sampled_from([np.float32, np.uint8])))
    if gaps and values.dtype.kind == "f" and draw(st.booleans()):
        is_missing = rng.random(shape) < 0.08
        values[is_missing] = rng.choice([np.nan, np.inf, -np.inf], is_missing.sum())
    return to_dataarray(values), draw(draw_chunks(shape))


def chunk_volume(volume, chunks):
    import dask.array as da

    return volume.copy(data=da.from_array(volume.data, chunks, asarray=False))


def track_reads(volume):
    """Return a chunked volume, and a Counter of how often each of its chunks is computed."""
    reads = collections.Counter()

    def record_read(values, block_id):
        reads[block_id] += 1
        return values

    name = f"read-{id(reads)}"
    return volume.copy(
        data=volume.data.map_blocks(record_read, meta=volume.data._meta, name=name)
    ), reads


def create_globe(step=2.0, start=0.0):
    """Return the coordinates of an ocean that covers the Earth."""
    return xr.Dataset(
        coords={
            "depth": ("depth", np.arange(0, 1001, 100.0), {"units": "m"}),
            "lat": np.arange(-60, 61, step),
            "lon": np.arange(0, 360, step) + start,
        }
    )


def to_curvilinear(volume):
    """Give a volume on `create_globe` longitudes and latitudes of two dimensions."""
    lat, lon = (coord.data for coord in xr.broadcast(volume.lat, volume.lon))
    volume = volume.drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    return volume.assign_coords(lat=(("j", "i"), lat), lon=(("j", "i"), lon))


def create_outcropping_volume(sign):
    """Return a blob on layers of which the lower ones lose their thickness along x."""
    s, y, x = (xr.DataArray(np.arange(n), dims=d) for d, n in {"s": 12, "y": 9, "x": 30}.items())
    volume = 1 - ((s - 6) / 3) ** 2 - ((y - 4) / 3) ** 2 - ((x - 15) / 13) ** 2
    return volume.assign_coords(height=sign * np.minimum(s, (16 - x).clip(2, 11)) + 0 * y)


def create_lens(grid, east):
    """Return a field that is positive within 30 degrees of (east, 0), from 250 to 750 m deep."""
    cosine = np.cos(np.radians(grid.lat)) * np.cos(np.radians(grid.lon - east))
    inside = 30 - np.degrees(np.arccos(cosine))
    # Mirrored above and below, so that the top and the bottom lie halfway between two depths.
    field = xr.where(abs(grid.depth - 500) < 250, inside, -abs(inside) - 1e-9)
    return field.assign_coords(depth=grid.depth).rename("lens")
