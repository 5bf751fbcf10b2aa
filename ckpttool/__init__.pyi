from .checkpoint.checkpoint import Checkpoint as Checkpoint
from .checkpoint.checkpoint import Layout as Layout
from .errors import CkptError as CkptError
from .errors import DamagedError as DamagedError
from .errors import InternalError as InternalError
from .errors import RefusedError as RefusedError
from .errors import UnsupportedError as UnsupportedError
from .errors import UsageError as UsageError
from .operations.averaging import average as average
from .operations.cataloguing import catalogue as catalogue
from .operations.convert import convert as convert
from .operations.convert import reshard as reshard
from .operations.diff import diff as diff
from .operations.inspect import inspect as inspect
from .operations.opening import open as open
from .operations.pruning import prune as prune
from .operations.repairing import repair as repair
from .operations.runs import latest as latest
from .operations.runs import list_run as list_run
from .operations.seals import seal as seal
from .operations.validation import validate as validate
from .operations.verification import verify as verify
from .registry import list_formats as list_formats
from .tensors.tensor import Tensor as Tensor

__version__: str
