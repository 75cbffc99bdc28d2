"""The steps. In each, `p` is the program.

None may do what cuda.h leaves undefined, depend on where the driver puts memory or on how much is
free, or read bytes that it has not written.
"""

from . import allocations, captures, contexts, mappings, pools, queries, sharing, work, wrong
from .allocations import finish

__all__ = [
    "allocations",
    "captures",
    "contexts",
    "finish",
    "mappings",
    "pools",
    "queries",
    "sharing",
    "work",
    "wrong",
]
