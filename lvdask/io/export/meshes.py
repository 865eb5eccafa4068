"""Mesh files: PLY, STL and OBJ through meshio, and VTP through VTK."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError, import_extra
from lvdask.io.vtk import capture_vtk_errors
from lvdask.storage.atomic import SIGNATURE, PathLike
from lvdask.surfaces.mesh import check_mesh_arrays

_HEADER_BYTES = 80


@dataclasses.dataclass
class HostMesh:
    """A validated mesh in NumPy arrays; `values` are the numeric variables on its vertices."""

    vertices: np.ndarray
    faces: np.ndarray
    normals: np.ndarray | None
    values: dict[str, np.ndarray]

    @classmethod
    def from_dataset(cls, mesh: xr.Dataset) -> Self:
        """Compute and validate a mesh Dataset."""
        mesh = to_cpu(mesh).compute()
        vertices, faces = check_mesh_arrays(mesh["vertices"].data, mesh["faces"].data, "the mesh")
        values = {
            str(name): array.to_numpy().astype(np.result_type(array.dtype, np.float32))
            for name, array in mesh.data_vars.items()
            if array.dims == mesh["vertices"].dims[:1] and array.dtype.kind in "biuf"
        }
        normals = mesh["normals"].to_numpy() if "normals" in mesh else None
        return cls(vertices.astype(np.float64, copy=False), faces, normals, values)


def get_mesh_writer(path: PathLike) -> Callable[[HostMesh, Path], None]:
    """Return the function that writes the format of `path`, if its library is installed."""
    suffix = Path(path).suffix.lower()
    if suffix not in WRITERS:
        raise InputError(
            f"{path}: a mesh file's name ends in {', '.join(WRITERS)}; for Zarr use to_zarr or save"
        )
    import_extra("pyvista" if suffix == ".vtp" else "meshio", "formats")
    return WRITERS[suffix]


def to_polydata(mesh: HostMesh) -> Any:
    """Return a copy of `mesh` as a ``pyvista.PolyData``."""
    pyvista = import_extra("pyvista", "formats")
    data = pyvista.PolyData()
    if len(mesh.faces):
        data = pyvista.PolyData.from_regular_faces(mesh.vertices.copy(), mesh.faces, deep=True)
        if mesh.normals is not None:
            data.point_data.active_normals = mesh.normals.copy()
        for name, values in mesh.values.items():
            data.point_data.set_array(values, name, deep_copy=True)
    return data


def save_vtk(data: Any, path: Path) -> None:
    """Write a PyVista object, legacy or XML according to the suffix, with lvdask's signature."""
    from vtkmodules.vtkIOLegacy import vtkDataSetWriter
    from vtkmodules.vtkIOXML import vtkXMLDataObjectWriter

    vtk_writer: Any
    if is_legacy := path.suffix.lower() == ".vtk":
        vtk_writer = vtkDataSetWriter()
        vtk_writer.SetHeader(SIGNATURE)
        vtk_writer.SetFileTypeToBinary()
    else:
        vtk_writer = vtkXMLDataObjectWriter.NewWriter(data.GetDataObjectType())
        vtk_writer.UnRegister(None)
        vtk_writer.SetHeaderTypeToUInt64()
        vtk_writer.EncodeAppendedDataOff()
        vtk_writer.SetCompressorTypeToNone()
        # VTK does not escape names in XML.
        for group in (data.GetPointData(), data.GetFieldData()):
            arrays = [group.GetAbstractArray(k) for k in range(group.GetNumberOfArrays())]
            for name, array in sanitise_names(
                {a.GetName(): a for a in arrays}, r"[<>&\"\x00-\x1f]", []
            ).items():
                array.SetName(name)
        fields = [data.GetFieldData().GetAbstractArray(k) for k in range(len(data.field_data))]
        data.GetFieldData().Initialize()
        data.field_data[SIGNATURE] = [1]
        for array in fields:
            data.GetFieldData().AddArray(array)
    vtk_writer.SetInputData(data)
    vtk_writer.SetFileName(str(path))
    with capture_vtk_errors() as messages:
        is_written = vtk_writer.Write()
    if not is_written or vtk_writer.GetErrorCode() or messages:
        raise OSError(f"VTK could not write in {path.parent}: is the disk full, or read-only?")
    if not is_legacy:
        # Overwrite the placeholder field with an XML comment, which a re-saved copy will not have.
        with path.open("r+b") as file:
            (placeholder, *_) = re.finditer(
                rb"(?s)<DataArray [^>]*?(/>|>.*?</DataArray>)", file.read(4096)
            )
            file.seek(placeholder.start())
            file.write(f"<!-- {SIGNATURE} -->".encode().ljust(len(placeholder[0])))


def _write_vtp(mesh: HostMesh, path: Path) -> None:
    save_vtk(to_polydata(mesh), path)


def _write_ply(mesh: HostMesh, path: Path) -> None:
    normals = ("nx", "ny", "nz")
    values = {} if mesh.normals is None else dict(zip(normals, mesh.normals.T, strict=True))
    # A name is one word of the header.
    values |= sanitise_names(mesh.values, r"[^A-Za-z0-9_]", [*"xyz", *normals])
    _write_with_meshio(mesh, path, "ply", values, binary=True)


def _write_obj(mesh: HostMesh, path: Path) -> None:
    _write_with_meshio(mesh, path, "obj", {} if mesh.normals is None else {"obj:vn": mesh.normals})


def _write_stl(mesh: HostMesh, path: Path) -> None:
    if len(mesh.faces):
        a, b = mesh.vertices[mesh.faces[:: len(mesh.faces) // 10_000 + 1, :2].T]
        with np.errstate(over="ignore"):
            error = np.abs(a.astype(np.float32) - a).max()
        if error > 0.1 * np.median(np.linalg.norm(a - b, axis=1)):
            raise InputError(
                "STL has single precision, which cannot resolve triangles this small at this "
                "distance from the origin: write .ply or .vtp, or move the vertices first"
            )
    with np.errstate(invalid="ignore"):  # an external mesh may have triangles without area
        _write_with_meshio(mesh, path, "stl", {}, binary=True)


def _write_with_meshio(
    mesh: HostMesh, path: Path, file_format: str, values: dict, **options: Any
) -> None:
    import meshio

    cells = [("triangle", mesh.faces.astype(np.int32, copy=False))]
    meshio.write(
        path, meshio.Mesh(mesh.vertices, cells, values), file_format=file_format, **options
    )
    # Overwrite meshio's comment with the signature.
    with path.open("r+b") as file:
        file.seek(
            0 if file_format == "stl" else file.read(_HEADER_BYTES).index(b"Created by meshio")
        )
        start = file.tell()
        length = _HEADER_BYTES if file_format == "stl" else len(file.readline().rstrip())
        file.seek(start)
        file.write(SIGNATURE.encode().ljust(length))


def sanitise_names(values: dict[str, Any], forbidden: str, reserved: list[str]) -> dict[str, Any]:
    """Replace matches of `forbidden` in the keys with "_", keeping the keys distinct."""
    result: dict[str, Any] = {}
    for name, array in values.items():
        legal_name = re.sub(forbidden, "_", name) or "_"
        while legal_name in result or legal_name in reserved:
            legal_name += "_"
        result[legal_name] = array
    return result


WRITERS = {".ply": _write_ply, ".stl": _write_stl, ".obj": _write_obj, ".vtp": _write_vtp}
