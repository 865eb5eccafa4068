"""voxel2vec: embeddings of the values of a volume, learned from neighbouring voxels."""

from lvdask.volumes.model import Voxel2Vec
from lvdask.volumes.ranking import rank_variables
from lvdask.volumes.series import association, representative_steps

__all__ = ["Voxel2Vec", "association", "rank_variables", "representative_steps"]
