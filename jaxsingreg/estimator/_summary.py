"""What a fit found, in words and a table, for terminals and notebooks."""

import dataclasses
import functools
import html
from typing import Any

import numpy as np

from .._core.inputs import as_level
from .._regression.result import Fit
from .._regression.stats import SufficientStats
from .._regression.status import ADVICE, Status
from ._auto import GAP
from ._equations import Equation, equations_of
from ._frames import listing
from ._table import as_plain, root_of, solve
from ._typos import BrokenRelation

_LABELS = 2
# An equation whose misfit is more than this share of its spread is just a regression.
_NEAR = 0.02


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RegressionSummary:
    """The report of `SingularRegression.summary`. Print it, or show it in a notebook.

    Attributes
    ----------
    relations, collinear
        The exact relations that involve a response, and those among the regressors.
    broken
        Identities that hold on all but a few rows.
    """

    relations: list[str]
    collinear: list[str]
    broken: list[BrokenRelation]
    _sections: dict[str, list[str]]
    _fit: Fit
    _names: list[str]
    _intercept: bool
    _level: float

    @functools.cached_property
    def coefficients(self) -> dict[str, np.ndarray]:
        """The table by columns, ready for `pandas.DataFrame` or `polars.DataFrame`.

        They are `response`, `term`, `coef`, `stderr`, `t`, `pvalue`, `lower` and `upper`.
        """
        return _coefficients(self._fit, self._names, self._intercept, self._level)

    def __repr__(self) -> str:
        blocks = [
            [title, *(f"  {line}" for line in body)] for title, body in self._sections.items()
        ]
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        forms = [f"{'<' if i < _LABELS else '>'}{width}" for i, width in enumerate(widths)]
        table = ["  ".join(map(format, row, forms)) for row in rows]
        table.insert(1, "-" * len(table[0]))
        return "\n\n".join("\n".join(map(str.rstrip, block)) for block in (*blocks, table))

    def _repr_html_(self) -> str:
        def tags(name: str, texts: list[str]) -> str:
            return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)

        sections = "".join(
            f"<p>{tags('strong', [title])}</p><ul>{tags('li', body)}</ul>"
            for title, body in self._sections.items()
        )
        head, *rows = self._cells()
        body = "".join(
            f"<tr>{tags('th', row[:_LABELS])}{tags('td', row[_LABELS:])}</tr>" for row in rows
        )
        table = f"<table><thead><tr>{tags('th', head)}</tr></thead><tbody>{body}</tbody></table>"
        # The classes keep MathJax from reading a pair of dollar signs in names as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{sections}{table}</div>'

    def _cells(self) -> list[list[str]]:
        tail = (1 - self._level) / 2
        ends = [f"{100 * end:g}%" for end in (tail, 1 - tail)]
        rows, previous = [["response", "term", "coef", "std err", "t", "p", *ends]], None
        formats = (".6g", ".6g", ".2f", ".3g", ".4g", ".4g")
        for response, term, *numbers in zip(*self.coefficients.values(), strict=True):
            cells = [
                "" if np.isnan(a) else f"{a:{f}}" for a, f in zip(numbers, formats, strict=True)
            ]
            rows.append([response if response != previous else "", term, *cells])
            previous = response
        return rows


def summarise(
    fit: Fit, stats: SufficientStats, record: dict[str, Any], level: float
) -> RegressionSummary:
    plain, names, (p, n) = as_plain(stats), record["names"], fit.coef.shape
    collinear, relations = equations_of(fit, plain, record["steps"])
    broken = [BrokenRelation(equation, list(rows)) for equation, rows in record["broken"]]
    known = {equation.text(names) for equation in relations} | {b.equation for b in broken}
    notes = [f"{flag.name}: {advice}" for flag, advice in ADVICE.items() if fit.status & flag]
    if collinear:
        notes.append(
            "Coefficients without a standard error are not determined by the data; those "
            "shown are the smallest that fit."
        )
    size = f"{float(fit.nobs):,.10g} rows, {_count(p, 'response')}, {_count(n, 'regressor')}"
    sections = {
        f"Regression of {size}{' and an intercept' if plain['intercept'] else ''}": [
            _noise_rank(fit, record),
            _design_rank(fit, plain, record["options"]["rtol"]),
            f"Log-likelihood {-float(fit.nll):.2f} on the support, "
            f"AIC {float(fit.aic):.2f}, BIC {float(fit.bic):.2f}",
        ],
        "Relations": [_with_misfit(equation, names) for equation in relations],
        "Relations that nearly hold, but count as noise": [
            _with_misfit(equation, names)
            for equation in _near_relations(fit, stats, plain, record)
            if equation.text(names) not in known
        ],
        "Relations that hold on all but a few rows (typing errors?)": [
            f"{equation}   except in row{'s' * (len(rows) > 1)} {listing(rows)}"
            for equation, rows in broken
        ],
        "Collinear regressors": [_with_misfit(equation, names) for equation in collinear],
        "Notes": notes,
    }
    return RegressionSummary(
        relations=[equation.text(names) for equation in relations],
        collinear=[equation.text(names) for equation in collinear],
        broken=broken,
        _sections={title: body for title, body in sections.items() if body},
        _fit=fit,
        _names=names,
        _intercept=plain["intercept"],
        _level=float(as_level(level)),
    )


def _near_relations(
    fit: Fit, stats: SufficientStats, plain: dict[str, Any], record: dict[str, Any]
) -> list[Equation]:
    """Those that rounding could explain, or else the close ones within the gap above it."""
    steps, rtol = record["steps"], record["options"]["rtol"]
    if not steps.any():
        return []
    lenient = solve(stats, resolution=steps if record["doubt"] else GAP * steps, rtol=rtol)
    found = equations_of(lenient, plain, steps)[1] if lenient.rank < fit.rank else []
    return [e for e in found if record["doubt"] or e.misfit < _NEAR * e.spread]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _with_misfit(equation: Equation, names: list[str]) -> str:
    misfit = f"   (to {equation.misfit:.2g}, root mean square)" if equation.misfit else ""
    return equation.text(names) + misfit


def _margins(sizes: np.ndarray, rank: int) -> str:
    parts = [f"weakest kept {sizes[rank - 1]:.3g}"] if rank else []
    parts += [f"strongest dropped {sizes[rank]:.2g}"] if rank < len(sizes) else []
    return f" (in cutoffs: {', '.join(parts)})" if parts else ""


def _noise_rank(fit: Fit, record: dict[str, Any]) -> str:
    rank, sizes, options = int(fit.rank), np.asarray(fit.spectrum), record["options"]
    if options["rank"] == rank and (sizes[rank:] > 1).any():
        verdict = "as asked"
    elif fit.status & Status.TOO_FEW_SAMPLES:
        verdict = "a lower bound"
    elif record["doubt"]:
        verdict = f"in doubt: {record['doubt']}"
    elif record["broken"]:
        verdict = "in doubt: a few rows break a relation"
    else:
        verdict = "in doubt" if (sizes[:rank] < GAP).any() else "clear"
    return f"Noise rank {rank} of {len(sizes)}, {verdict}{_margins(sizes, rank)}"


def _design_rank(fit: Fit, plain: dict[str, Any], rtol: float | None) -> str:
    n, constant = plain["regressors"], int(plain["intercept"])
    x, rank = root_of(plain)[:, 1 : 1 + n], int(fit.x_rank) - constant
    size = np.hypot.reduce(x, axis=0)
    cutoff = (
        plain["cutoffs"][: plain["regressors"]]
        if rtol is None
        else max(rtol, np.finfo(float).eps ** 2)
    )
    sizes = np.linalg.svd(x[1:] / np.where(size > 0, size, 1) / cutoff, compute_uv=False)
    verdict = "in doubt" if (sizes[:rank] < GAP).any() else "clear"
    return f"Design rank {rank + constant} of {n + constant}, {verdict}{_margins(sizes, rank)}"


def _coefficients(
    fit: Fit, names: list[str], intercept: bool, level: float
) -> dict[str, np.ndarray]:
    def joined(constants: Any, slopes: Any) -> np.ndarray:
        both = np.concatenate([constants[:, None], slopes], axis=1)[:, 1 - intercept :]
        return both.reshape(-1, *both.shape[2:])

    p, n = fit.coef.shape
    terms = ["(intercept)"] * intercept + names[:n]
    coef, stderr = joined(fit.intercept, fit.coef), joined(fit.intercept_stderr(), fit.stderr())
    lower, upper = joined(fit.intercept_conf_int(level), fit.conf_int(level)).T
    return {
        "response": np.repeat(names[n:], len(terms)),
        "term": np.tile(np.array(terms, str), p),
        "coef": coef,
        "stderr": stderr,
        "t": coef / np.where(stderr > 0, stderr, np.nan),
        "pvalue": joined(fit.intercept_pvalues(), fit.pvalues()),
        "lower": lower,
        "upper": upper,
    }
