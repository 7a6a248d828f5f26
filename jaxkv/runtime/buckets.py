"""Shapes are rounded up to a few sizes, so that few programs are ever compiled."""


def get_bucket(size: int, minimum: int = 1) -> int:
    """The next power of two."""
    return max(minimum, 1 << (int(size) - 1).bit_length())


def get_tight_bucket(size: int, minimum: int = 1) -> int:
    """The next power of two or, for large sizes, three quarters of it if that is enough."""
    rounded = get_bucket(size, minimum)
    return rounded * 3 // 4 if rounded >= 8 * minimum and size <= rounded * 3 // 4 else rounded


def get_fine_bucket(size: int, minimum: int) -> int:
    """One of four sizes for each doubling, in steps of at least `minimum`."""
    return round_up(size, max(minimum, get_bucket(size) // 8))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
