"""The keyword arguments of `jaxkv.compare` that all variants share."""

from jaxkv.config.mesh import MeshLike
from jaxkv.config.training import SharedTrainKwargs
from jaxkv.data.reader import Data


class CompareKwargs(SharedTrainKwargs, total=False):
    """The keys of `TrainKwargs` and `ConversionKwargs` that are not axes, and `val_data` and `mesh`."""

    val_data: Data | None
    mesh: MeshLike
    max_tokens: int | None
