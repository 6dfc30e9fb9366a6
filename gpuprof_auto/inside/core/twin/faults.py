"""Surviving the SIGBUS of a mapped file that has been cut short. Python cannot, so these do not."""


def guard(address: int, size: int) -> None:
    """On a fault in this mapping, put plain memory in its place. A size of 0 ends that."""


def has_faulted(address: int) -> bool:
    return False


def uninstall_sigbus() -> None:
    """Give the program its own SIGBUS handler back, until our next write."""


def write(memory: memoryview, offset: int, content: bytes) -> None:
    memory[offset : offset + len(content)] = content
