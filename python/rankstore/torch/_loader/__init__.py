from .loader import ResumableLoader

__all__ = ["ResumableLoader"]
