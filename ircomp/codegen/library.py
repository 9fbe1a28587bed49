"""Where pickles of commit 3d99c25 look for the class of code that was compiled in process."""

from ircomp.backend.library import _InProcess

__all__ = ["_InProcess"]
