"""Readers for VTK's legacy and XML files: points as particles, and grids as volumes."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, import_extra
from lvdask.io.arrays.lazy import LazyArray, Slices, create_grid_dataset
from lvdask.io.blocks import Arrays, create_particle_dataset, read_single_block
from lvdask.io.formats import check_min_size, wrap_read_errors
from lvdask.io.sources import Source

_XML_TYPES = ("ImageData", "RectilinearGrid", "StructuredGrid", "UnstructuredGrid", "PolyData")
_MAX_COMPRESSION_RATIOS = {b"ZLib": 1100, b"LZ4": 300, b"LZMA": 8000}
_TRUNCATED_TAIL = re.compile(
    rb"\n(SCALARS|VECTORS|NORMALS|TENSORS|FIELD) [^\n]*\s*(L[A-Z_]* ?\w*\s*)?\Z"
)
_BOX_FIELDS = (":box_min", ":box_max", ":periodic", ":box_is_extent")  # as `export` writes them
_VALID_MASK = "vtkValidPointMask"
_HIDDEN_POINT, _HIDDEN_CELL = 2, 32  # bits of vtkGhostType
# vtkOutputWindow is a process-wide singleton.
_window_lock = threading.RLock()


def open_vtk_points(path: str) -> xr.Dataset:
    """Open the points of a file with their point data, and the cell data of one-point cells."""
    arrays, values = read_single_block(functools.partial(_read_points, Source.from_path(path)))
    position = arrays.pop(":points")
    # Arrays named x, y or z become coordinates under another name, so models do not train on them.
    arrays = {f"{n}_data" if n in tuple("xyz") else n: array for n, array in arrays.items()}
    attrs: dict[str, Any] = {"time": float(values[":time"][0])} if ":time" in arrays else {}
    attrs |= {key[1:]: values[key].copy() for key in _BOX_FIELDS if key in values}
    arrays = {name: array for name, array in arrays.items() if name not in (":time", *_BOX_FIELDS)}
    arrays |= {axis: position[:, k] for k, axis in enumerate("xyz")}
    ds = create_particle_dataset(arrays, attrs)
    return ds.set_coords([f"{axis}_data" for axis in "xyz" if f"{axis}_data" in ds])


def open_vtk_grid(path: str) -> xr.Dataset:
    """Open an image or a rectilinear grid. Cell data lies at the cells' centres.

    Beside point data, cell data has the dimensions ``z_c``, ``y_c`` and ``x_c``.
    """
    source = Source.from_path(path)
    with _open_reader(source) as reader:
        # Inline data, unlike appended data, would be parsed again for every sub-extent.
        is_appended = reader.IsA("vtkXMLImageDataReader") and b'"appended"' in source.read_head(
            2**16
        )
        is_streamable = is_appended or reader.IsA("vtkXMLPImageDataReader")
        if is_streamable:
            reader.UpdateInformation()
            extent = reader.GetOutputInformation(0).Get(reader.GetExecutive().WHOLE_EXTENT())
    if is_streamable:
        low, high = np.array(extent[::2]), np.array(extent[1::2])
        # Reading the last corner detects a truncated file.
        arrays = _read_grid(source, (np.maximum(high - 1, low), high))
    else:
        lazy, arrays = read_single_block(functools.partial(_read_grid, source))
        low, high = arrays[":extent"][::2], arrays[":extent"][1::2]
    parts: list[xr.Dataset] = []
    for is_cell_data, prefix in enumerate(("point:", "cell:")):
        dims = [f"{axis}_c" if parts else axis for axis in "xyz"]
        shape = tuple(np.maximum(high - low + 1 - is_cell_data, 1)[::-1].tolist())
        variables = {}
        for key in (key for key in arrays if key.startswith(prefix)):
            name, component_shape = (
                key.removeprefix(prefix).replace("/", "_"),
                arrays[key].shape[3:],
            )
            name += "_c" * any(name in part for part in parts)
            labels = [
                *dims[::-1],
                *(f"component_{n}" if n != 3 else "component" for n in component_shape),
            ]
            if is_streamable:
                read_slices = functools.partial(_read_subextent, source, key, low, high)
                array = LazyArray(
                    read_slices,
                    shape + component_shape,
                    arrays[key].dtype,
                    [1, *shape[1:], *component_shape],
                )
                variables[name] = array.to_variable(labels)
            else:
                variables[name] = xr.Variable(labels, lazy[key])
        if variables:
            part = _assign_coordinates(
                variables, arrays, dims, low + is_cell_data * (high > low) / 2, bool(is_cell_data)
            )
            parts.append(part.squeeze([dim for dim in dims[::-1] if part.sizes[dim] == 1][:1]))
    if not parts:
        raise InputError("the file has no point data or cell data")
    return xr.merge(parts, compat="override", join="exact", combine_attrs="override")


@contextlib.contextmanager
def capture_vtk_errors() -> Iterator[list[str]]:
    """Capture VTK's errors and warnings, which it would otherwise only print.

    The yielded list is filled when the block exits.
    """
    core = import_extra("vtkmodules.vtkCommonCore", "formats")
    messages: list[str] = []
    with _window_lock:
        window, previous_window = core.vtkStringOutputWindow(), core.vtkOutputWindow.GetInstance()
        verbosity, warning_display = (
            core.vtkLogger.GetCurrentVerbosityCutoff(),
            core.vtkObject.GetGlobalWarningDisplay(),
        )
        core.vtkOutputWindow.SetInstance(window)
        core.vtkLogger.SetStderrVerbosity(core.vtkLogger.VERBOSITY_OFF)
        core.vtkObject.GlobalWarningDisplayOn()
        try:
            yield messages
        finally:
            core.vtkObject.SetGlobalWarningDisplay(warning_display)
            core.vtkLogger.SetStderrVerbosity(verbosity)
            core.vtkOutputWindow.SetInstance(previous_window)
            text = window.GetOutput()
            text = text.decode(errors="replace") if isinstance(text, bytes) else text
            messages += re.findall(r", line \d+\n(?:\w+ \(\w+\): )?(.+)", text)


@contextlib.contextmanager
def _open_reader(source: Source) -> Iterator[Any]:
    """Yield the VTK reader for a file, and raise on exit if it reported an error."""
    with wrap_read_errors(source.path), source.open_local_path() as path:
        head = source.read_head(2**16)
        if type_match := re.search(rb"<VTKFile[^>]*\btype=.(\w+)", head):
            if (xml_type := type_match[1].decode()) not in (
                *_XML_TYPES,
                *(f"P{t}" for t in _XML_TYPES),
            ):
                raise InputError(f"the file is a VTK {xml_type} of other files: pass those instead")
            reader = getattr(
                import_extra("vtkmodules.vtkIOXML", "formats"), f"vtkXML{xml_type}Reader"
            )()
        else:
            xml_type, reader = (
                "",
                import_extra("vtkmodules.vtkIOLegacy", "formats").vtkDataSetReader(),
            )
            for attribute_type in (
                "Scalars",
                "Vectors",
                "Normals",
                "Tensors",
                "ColorScalars",
                "Fields",
            ):
                getattr(reader, f"ReadAll{attribute_type}On")()
        with source.open() as file:
            file.seek(max(source.get_size() - 4096, 0))
            tail = file.read()
        if xml_type in ("", *_XML_TYPES):  # the others only list their pieces
            _check_size(source, head)
        if b"</VTKFile>" not in tail if xml_type else _TRUNCATED_TAIL.search(tail):
            raise InputError("the file is truncated: it ends before its last values")
        reader.SetFileName(path)
        if not xml_type and re.search(rb"(?i)\nASCII\s", head) and not tail[-1:].isspace():
            # Without a last line feed, VTK does not detect missing values.
            reader.SetInputString(Path(path).read_text("latin-1") + "\n")
            reader.ReadFromInputStringOn()
        with capture_vtk_errors() as messages:
            yield reader
        if messages:
            raise InputError(f"the file is corrupt or truncated; VTK: {messages[0][:200]}")


def _check_size(source: Source, head: bytes) -> None:
    """Reject point counts that exceed the file size, before VTK allocates memory for them."""
    counts = [int(n) for n in re.findall(rb'(?:\nPOINTS\s+|NumberOfPoints=")(\d+)', head)]
    if sizes := re.search(rb"\nDIMENSIONS\s+(\d+)\s+(\d+)\s+(\d+)", head):
        counts.append(math.prod(max(int(size) - 1, 1) for size in sizes.groups()) // 8)
    if extent := re.search(rb'<Piece\s+Extent="([-\d\s]+)"', head):
        bounds = [int(end) for end in extent[1].split()]
        counts.append(
            math.prod(max(b - a, 1) for a, b in zip(bounds[::2], bounds[1::2], strict=True))
        )
    compressor = re.search(rb'compressor="vtk(ZLib|LZ4|LZMA)', head)
    check_min_size(
        source,
        max(counts, default=0) // (_MAX_COMPRESSION_RATIOS[compressor[1]] if compressor else 1),
    )


def _extract_arrays(data: Any) -> Arrays:
    from vtkmodules.util.numpy_support import vtk_to_numpy

    arrays = (data.GetArray(k) for k in range(data.GetNumberOfArrays()))
    named = {array.GetName() or "values": array for array in arrays if array is not None}
    return {name: vtk_to_numpy(array) for name, array in named.items() if name != "vtkGhostType"}


def _read_points(source: Source) -> Arrays:
    with _open_reader(source) as reader:
        reader.Update()
    from vtkmodules.util.numpy_support import vtk_to_numpy

    data = reader.GetOutput()
    if data is None or not data.GetNumberOfPoints():
        raise InputError("there are no particles")
    arrays = _extract_arrays(data.GetPointData()) | {
        ":points": vtk_to_numpy(data.GetPoints().GetData())
    }
    if (cell_arrays := _extract_arrays(data.GetCellData())) and not data.IsA("vtkStructuredGrid"):
        cells = data.GetVerts() if data.IsA("vtkPolyData") else data.GetCells()
        points = vtk_to_numpy(cells.GetConnectivityArray())
        if data.GetNumberOfCells() == len(points) == data.GetNumberOfPoints():
            arrays = {
                name: array[np.argsort(points)] for name, array in cell_arrays.items()
            } | arrays
    if (ghosts := data.GetPointGhostArray()) is not None:  # duplicates from another piece
        arrays = {name: array[vtk_to_numpy(ghosts) == 0] for name, array in arrays.items()}
    fields = _extract_arrays(data.GetFieldData())
    arrays |= {key: fields[key] for key in _BOX_FIELDS if key in fields}
    time = fields.get("TimeValue", fields.get("TIME"))
    return arrays if time is None else arrays | {":time": time}


def _read_grid(
    source: Source, corners: tuple[np.ndarray, np.ndarray] | None = None, key: str | None = None
) -> Arrays:
    """Read the geometry and all arrays or just `key`, everywhere or between two corners."""
    with _open_reader(source) as reader:
        if key is not None:
            reader.UpdateInformation()
            for selection in (
                reader.GetPointDataArraySelection(),
                reader.GetCellDataArraySelection(),
            ):
                selection.DisableAllArrays()
                for name in (key.partition(":")[2], "vtkGhostType", _VALID_MASK):
                    selection.EnableArray(name)
        if corners is None:
            reader.Update()
        else:
            reader.UpdateExtent(np.column_stack(corners).ravel().tolist())
    from vtkmodules.util.numpy_support import vtk_to_numpy

    grid = reader.GetOutput()
    extent = np.array(grid.GetExtent())
    arrays = {":extent": extent}
    if grid.IsA("vtkImageData"):
        direction = np.reshape(grid.GetDirectionMatrix().GetData(), (3, 3))
        arrays |= {":origin": np.array(grid.GetOrigin()), ":steps": direction * grid.GetSpacing()}
    else:
        arrays |= {
            f":{a}": vtk_to_numpy(getattr(grid, f"Get{a.upper()}Coordinates")()) for a in "xyz"
        }
    for is_cell_data, (kind, data) in enumerate(
        {"point": grid.GetPointData(), "cell": grid.GetCellData()}.items()
    ):
        shape = np.maximum(extent[1::2] - extent[::2] + 1 - is_cell_data, 1)[::-1]
        fields, is_hidden = _extract_arrays(data), _find_hidden(data, bool(is_cell_data))
        for name, values in fields.items():
            if is_hidden is not None and name != _VALID_MASK:
                values = values.astype(np.result_type(values.dtype, np.float32))
                values[is_hidden] = np.nan
            arrays[f"{kind}:{name}"] = values.reshape(*shape, *values.shape[1:])
    return arrays


def _find_hidden(data: Any, is_cell_data: bool) -> np.ndarray | None:
    """Return which points or cells are blanked, as outside the source of a resampled image."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    masks = []
    if (ghosts := data.GetArray("vtkGhostType")) is not None:
        masks.append(vtk_to_numpy(ghosts) & (_HIDDEN_CELL if is_cell_data else _HIDDEN_POINT) != 0)
    if (is_valid := data.GetArray(_VALID_MASK)) is not None:
        masks.append(vtk_to_numpy(is_valid) == 0)
    return np.logical_or.reduce(masks) if masks else None


def _read_subextent(
    source: Source, key: str, low: np.ndarray, high: np.ndarray, slices: Slices
) -> np.ndarray:
    start, stop = (
        np.array([getattr(axis_slice, end) for axis_slice in slices[2::-1]])
        for end in ("start", "stop")
    )
    corners = low + start, np.minimum(low + stop - key.startswith("point:"), high)
    return _read_grid(source, corners, key)[key][(*[slice(None)] * 3, *slices[3:])]


def _assign_coordinates(
    variables: dict[str, xr.Variable],
    grid: Arrays,
    dims: list[str],
    first_index: np.ndarray,
    is_cell_data: bool,
) -> xr.Dataset:
    if ":steps" in grid:
        # A flat image may have any spacing along its normal, including 0.
        steps = grid[":steps"] + np.diag(~grid[":steps"].any(axis=0))
        return create_grid_dataset(
            variables, grid[":origin"] + grid[":steps"] @ first_index, steps, dims=dims
        )
    coords = [grid[f":{axis}"] for axis in "xyz"]
    coords = [
        (coord[1:] + coord[:-1]) / 2 if is_cell_data and len(coord) > 1 else coord.copy()
        for coord in coords
    ]
    return xr.Dataset(variables, dict(zip(dims, coords, strict=True)))
