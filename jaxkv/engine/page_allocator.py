"""Reference-counted allocation of the pages of a paged cache."""

from collections.abc import Sequence

import numpy as np

from jaxkv.config.cache_layout import count_pages


class PageAllocator:
    """A sequence reserves the pages for its maximum length at once, so it is never preempted."""

    def __init__(self, page_count: int, page_size: int, table_shape: tuple[int, ...]) -> None:
        self.page_size = page_size
        self.page_table = np.full(table_shape, -1, np.int32)
        self.ref_counts = np.zeros(page_count, np.int32)

    def get_pages(self, batch_index: int) -> np.ndarray:
        return self.page_table[batch_index, self.page_table[batch_index] >= 0]

    def get_full_pages(self, batch_index: int, length: int) -> np.ndarray:
        """The pages that the first `length` tokens fill. They are never rewritten, so they can be shared."""
        return self.page_table[batch_index, : length // self.page_size].copy()

    def select_evictions(
        self, candidates: Sequence[int], max_length: int, shared_pages: np.ndarray
    ) -> Sequence[int] | None:
        """The shortest prefix of `candidates` whose release frees enough pages, or None if none does."""
        ref_counts = self.ref_counts.copy()
        ref_counts[shared_pages] += 1
        for count, batch_index in enumerate(candidates, 1):
            ref_counts[self.get_pages(batch_index)] -= 1
            if len(shared_pages) + (ref_counts == 0).sum() >= count_pages(max_length, self.page_size):
                return candidates[:count]
        return None

    def count_shared_tokens(self, is_selected: np.ndarray) -> int:
        """The longest prefix that two of the selected sequences store in the same pages."""
        table = self.page_table[is_selected]
        ref_counts = np.bincount(table[table >= 0], minlength=len(self.ref_counts))
        shared_entries = np.flatnonzero(((table >= 0) & (ref_counts[table] > 1)).any(0))
        return int(shared_entries.max(initial=-1) + 1) * self.page_size

    def release(self, batch_index: int) -> None:
        self.ref_counts[self.get_pages(batch_index)] -= 1
        self.page_table[batch_index] = -1

    def allocate(self, batch_index: int, max_length: int, shared_pages: np.ndarray) -> None:
        """Assign `shared_pages`, then free pages, to a released sequence."""
        self.ref_counts[shared_pages] += 1
        page_count = count_pages(max_length, self.page_size)
        new_pages = np.flatnonzero(self.ref_counts == 0)[: page_count - len(shared_pages)]
        self.ref_counts[new_pages] = 1
        self.page_table[batch_index, :page_count] = np.concatenate([shared_pages, new_pages])
