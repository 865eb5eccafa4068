"""Connected components of particles and meshes, merged across chunks."""
