"""RLHF as a short list of middleware. Each subpackage names its public parts in `__all__`."""

from ding_rlhf.errors import InputError, ResourceError, RunError
from ding_rlhf.extras import require_extra

__version__ = "0.3.0"
__all__ = ["InputError", "ResourceError", "RunError", "__version__", "require_extra"]
