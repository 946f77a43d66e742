import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """A write past this many bytes of a file is cut short and fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
