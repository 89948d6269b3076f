"""Turns a caller's data and options into what a fit starts from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gaussjax._arguments import ArrayLike, float_dtype, is_plain_call
from gaussjax.vbpca._blocks import Blocks, Reader, compiled
from gaussjax.vbpca._columns import column_names, require_representable, warn_of_empty_columns
from gaussjax.vbpca._host import constant, is_hosted, to_host
from gaussjax.vbpca._inputs import as_prior, as_rows, require_a_row, require_count, require_model
from gaussjax.vbpca._rows import InPlace, Table, chunk_length
from gaussjax.vbpca._start import first_model, resumed
from gaussjax.vbpca._summary import summarised
from gaussjax.vbpca._survey import Survey
from gaussjax.vbpca._units import Moments, completed_prior, moments_of
from gaussjax.vbpca.model import Model, Prior


class Options(NamedTuple):
    n_components: int
    noise: str
    prior: Prior | None = None
    start: Model | None = None
    is_for_steps: bool = False  # which may bring more rows, and have no search

    def checked(self, n_features: int, n_rows: int) -> "Options":
        """No table supports more components than it has rows or columns."""
        asked, start = require_count("n_components", self.n_components), self.start
        n_components = min(asked, n_features, n_features if self.is_for_steps else n_rows)
        if start is not None:
            require_model("start", start)
            found = (*start.w.mean.shape, start.noise)
            if found[::2] != (n_features, self.noise) or not n_components <= start.w.dim <= asked:
                wanted = n_features, asked, self.noise
                raise ValueError(
                    f"start has (features, components, noise) {found}, expected {wanted}"
                )
            n_components = start.w.dim
        prior = start.prior if self.prior is None and start is not None else self.prior
        return self._replace(
            n_components=n_components, prior=as_prior(prior, n_features, self.noise)
        )


class Problem(NamedTuple):
    table: Table  # perhaps a summary of the data
    prior: Prior  # in the data's units
    start: Model  # in standard units
    data: InPlace | None = None  # with `prior`, what carries derivatives


def from_array(x: ArrayLike, observed: ArrayLike, weights: ArrayLike, options: Options) -> Problem:
    rows = as_rows(x, observed, weights)
    require_a_row(rows)
    (n, d), dtype = rows.values.shape, float_dtype(rows.values)
    names, options = column_names(x, d), options.checked(d, n)
    if is_hosted(rows, options.prior, options.start):
        rows = to_host(rows)
        return from_host(lambda: [rows], Survey([rows]), names, options, is_held=True)

    rows = jax.tree.map(jnp.asarray, rows._replace(values=rows.values.astype(dtype)))
    moments = compiled(moments_of)(rows)
    if is_plain_call(moments):
        _review(to_host(moments), names, options.noise, dtype, dtype)
    prior = completed_prior(options.prior, moments, noise=options.noise, dtype=dtype)
    length = chunk_length((n, d), options.n_components, rows.observed is None)
    data = InPlace(rows, prior.center, prior.scale, length)
    table, fixed_prior, moments, start = constant((data, prior, moments, options.start))
    table = summarised(table) if table.is_complete else table
    start = _start(table, fixed_prior, moments, options._replace(start=start))
    return Problem(table, prior, start, data)


def from_host(
    read: Reader, survey: Survey, names: Sequence[Any], options: Options, *, is_held: bool
) -> Problem:
    """`options` are checked. Unless `is_held`, rows with holes are read again for each sweep."""
    moments, summary, d = survey.moments, survey.summary, len(names)
    _review(moments, names, options.noise, survey.precision, survey.given)
    prior = completed_prior(options.prior, moments, noise=options.noise, dtype=survey.precision)
    length = chunk_length((survey.n_rows, d), options.n_components, summary is not None)
    if summary is None:
        table = Blocks.of(read, prior, length, is_complete=False)
    else:
        table = Blocks.of(lambda: [summary], prior, min(length, d + 1), is_complete=True)
    table = table.held() if is_held or table.is_complete else table
    return Problem(table, prior, _start(table, prior, moments, options))


def _review(moments: Moments, names: Sequence[Any], noise: str, *dtypes: Any) -> None:
    require_representable(moments, names, noise, *dtypes)
    warn_of_empty_columns(names, moments.cells)


def _start(table: Table, prior: Prior, moments: Moments, options: Options) -> Model:
    if options.start is None:
        return first_model(table, prior, moments, options.n_components, options.is_for_steps)
    return resumed(options.start, prior, moments.cells, is_complete=table.is_complete)
