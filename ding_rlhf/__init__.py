"""RLHF as a short list of middleware. Each subpackage names its public parts in `__all__`."""

from typing import TYPE_CHECKING

from ding_rlhf.errors import InputError, ResourceError, RunError
from ding_rlhf.lazy import lazy_exports

if TYPE_CHECKING:
    from ding_rlhf.extras import require_extra

__version__ = "0.3.0"
__all__ = ["InputError", "ResourceError", "RunError", "__version__", "require_extra"]
__getattr__ = lazy_exports(__name__, require_extra="extras")  # it would double the time of this import
