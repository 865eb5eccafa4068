"""The cell of AMBER's netCDF convention, which LAMMPS and ASE also write."""

import numpy as np
import xarray as xr

from lvdask.io.particles.boxes import ADJUST_BOX, BOX_CHECK, compute_cell_vectors, create_box_attrs

_CELL_VARIABLES = ("cell_lengths", "cell_angles", "cell_origin")


def apply_amber_cell(frame: xr.Dataset) -> xr.Dataset:
    """Replace the cell variables of one frame, if it has them, with box attributes."""
    if "cell_lengths" not in frame.variables or frame["cell_lengths"].shape != (3,):
        return frame
    lengths = frame["cell_lengths"].to_numpy()
    is_periodic = lengths > 0
    # The length of an open axis is 0, and so may be the angles that involve it.
    is_defined = np.roll(is_periodic, 1) & np.roll(is_periodic, 2)
    angles = np.where(is_defined, frame.get("cell_angles", 90), 90)
    origin = np.asarray(frame.get("cell_origin", np.zeros(3)), float)
    attrs = create_box_attrs(origin, compute_cell_vectors(lengths, angles), is_periodic.tolist())
    frame = frame.drop_vars([*_CELL_VARIABLES, "cell_spatial", "cell_angular"], errors="ignore")
    # By default AMBER does not wrap positions into the cell.
    return frame.assign_attrs(attrs | {BOX_CHECK: ADJUST_BOX})
