"""Cosine nearest-neighbour search: exact, or by locality-sensitive hashing and re-ranking."""

import functools
from typing import Any

import numpy as np

MAX_EXACT_SIZE = 2**23
"""The total number of code elements above which hashing is faster, in the query benchmark."""

_SIGNATURE_BITS = 1024
_ROWS_PER_CANDIDATE = 200
_MIN_CANDIDATES = 400
_CANDIDATES_PER_MATCH = 20


class CosineSearch:
    """Unit vectors, and the object that each belongs to."""

    def __init__(self, rows: np.ndarray, objects: np.ndarray, exact: bool | None, seed: int):
        self.rows, self.objects, self.exact, self.seed = rows, objects, exact, seed

    @functools.cached_property
    def _lsh_index(self) -> tuple[Any, np.ndarray]:
        """The Faiss index of hyperplane signatures, and the centre of the hyperplanes."""
        import faiss

        index = faiss.IndexLSH(self.rows.shape[1], _SIGNATURE_BITS, True, False)
        index.rrot.init(self.seed % 2**31)
        # Centre the vectors, or those in a narrow cone would all have the same signature.
        centre = self.rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        for start in range(0, len(self.rows), 2**16):
            index.add(self.rows[start : start + 2**16] - centre)
        return index, centre

    def find_nearest(
        self,
        vector: np.ndarray,
        k: int,
        candidate_rows: np.ndarray | None,
        excluded_row: int | None,
        distinct: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best `k` of `candidate_rows`, except `excluded_row`, and their cosines.

        With `distinct`, each object has at most one row, and that of `excluded_row` has none.
        """
        n = len(self.rows) if candidate_rows is None else len(candidate_rows)
        exact = n * len(vector) <= MAX_EXACT_SIZE if self.exact is None else self.exact
        count = max(_CANDIDATES_PER_MATCH * k, _MIN_CANDIDATES, n // _ROWS_PER_CANDIDATE)
        while not exact and (fetch_count := count * len(self.rows) // n) < n // 2:
            index, centre = self._lsh_index
            rows = np.sort(index.search((vector - centre)[None], fetch_count)[1][0])
            if candidate_rows is not None:
                rows = rows[np.isin(rows, candidate_rows, kind="table")]
            # Avoid BLAS, whose threads would contend with the busy-waiting threads of Faiss.
            rows, cosines = self._filter_candidates(
                rows, np.vecdot(self.rows[rows], vector), excluded_row, distinct
            )
            # Recall is reliable only with several times more candidates than `k`.
            if len(rows) >= 4 * k:
                return _select_top_k(rows, cosines, k)
            count *= 3
        if candidate_rows is None:
            candidate_rows, cosines = np.arange(n), self.rows @ vector
        elif 4 * n < len(self.rows):
            cosines = self.rows[candidate_rows] @ vector
        else:
            cosines = (self.rows @ vector)[candidate_rows]
        return _select_top_k(
            *self._filter_candidates(candidate_rows, cosines, excluded_row, distinct), k
        )

    def _filter_candidates(
        self, rows: np.ndarray, cosines: np.ndarray, excluded_row: int | None, distinct: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Drop `excluded_row` from sorted `rows`; with `distinct`, keep each object's best."""
        if not distinct:
            selected = np.flatnonzero(rows != (-1 if excluded_row is None else excluded_row))
            return rows[selected], cosines[selected]
        objects = self.objects[rows]
        best = np.empty(len(self.rows), np.float32)  # pages are allocated lazily
        best[objects] = -np.inf
        np.maximum.at(best, objects, cosines)
        if excluded_row is not None:
            best[self.objects[excluded_row]] = np.inf
        selected = np.flatnonzero(cosines == best[objects])
        first_indices = np.empty(len(self.rows), np.intp)
        first_indices[objects[selected]] = len(rows)
        np.minimum.at(first_indices, objects[selected], selected)
        selected = selected[first_indices[objects[selected]] == selected]
        return rows[selected], cosines[selected]


def _select_top_k(rows: np.ndarray, cosines: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the best `k` of ascending rows; ties go to the lowest."""
    if k < len(rows):
        selected = np.flatnonzero(cosines >= np.partition(cosines, -k)[-k])
        rows, cosines = rows[selected], cosines[selected]
    order = np.argsort(-cosines, kind="stable")[:k]
    return rows[order], cosines[order].clip(-1, 1)
