"""Compares the memory of a contiguous cache and a paged cache, for requests of known lengths."""

import dataclasses
from collections.abc import Sequence

from jaxkv.config.cache_layout import CacheLayout, count_pages
from jaxkv.errors import JaxkvError

DEFAULT_PAGE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class PagingComparison:
    """The memory of concurrent requests that share no prefix."""

    page_size: int
    pages: int
    used_bytes: int  # occupied by the requests' tokens
    inline_bytes: int  # allocated by a contiguous cache, which reserves the full context for each sequence
    paged_bytes: int  # allocated by a paged cache with the smallest sufficient pool

    @property
    def inline_wasted_bytes(self) -> int:
        return self.inline_bytes - self.used_bytes

    @property
    def paged_wasted_bytes(self) -> int:
        return self.paged_bytes - self.used_bytes


def compare_paging(layout: CacheLayout, lengths: Sequence[int], page_size: int) -> PagingComparison:
    """Compare `layout`, a contiguous cache with one sequence for each of `lengths`, with its paged form."""
    if max(lengths) > layout.context:
        raise JaxkvError(f"a length of {max(lengths):,} exceeds the context of {layout.context:,}")
    exact_layouts = {length: dataclasses.replace(layout, batch=1, context=length) for length in set(lengths)}
    bytes_by_length = {length: exact.nbytes - exact.index_bytes for length, exact in exact_layouts.items()}
    used_bytes = sum(bytes_by_length[length] for length in lengths)
    page_count = sum(count_pages(length, page_size) for length in lengths)
    paged_layout = dataclasses.replace(layout, page_size=page_size, pages=page_count)
    return PagingComparison(page_size, page_count, used_bytes, layout.nbytes, paged_layout.nbytes)
