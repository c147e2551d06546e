"""Summarize how a fitted model uses each input column."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from skmpg._base.row_warnings import MissingValues, collect_missing_values, suppress_row_warnings
from skmpg._base.validation import Matrix, check_predict_input, to_dense
from skmpg._base.wrappers import unwrap_regressor
from skmpg._model.drift import find_drift
from skmpg._model.state import Profile
from skmpg._preprocessing.categorical import RARE_CATEGORY, CategoricalEncoding, get_categories
from skmpg._preprocessing.column_data import ColumnData, get_columns
from skmpg._preprocessing.date_parsing import DAY
from skmpg._preprocessing.normalization import MISSING_CATEGORY
from skmpg._preprocessing.records import convert_records
from skmpg._preprocessing.temporal import TemporalEncoding
from skmpg._preprocessing.tracing import Source, get_input_names, trace_outputs
from skmpg._preprocessing.transform import apply_steps
from skmpg._serialization.columns import UNKNOWN_MISSING_FRACTION
from skmpg.columns import _ColumnStep

_TRAINING_FIELDS = ["read_as", "used", "importance", "missing", "low", "high", "levels"]
# An absolute rank correlation with a target above this suggests leakage, and is rare without it.
_LEAKAGE_CORRELATION = 0.99
# Below this `oob_score_`, columns without another note get one about the poor fit.
_MIN_OOB_SCORE = 0.02
_MIN_ID_UNIQUE_FRACTION = 0.9  # An ID column has at least this many distinct values per row.
_YEARS = range(1800, 2100)  # Years are ordinal, even if the target is not smooth in them.
_CODE_NAME_PATTERN = re.compile(r"(^|[\W_])(?i:id|key|zip)$|[a-z]I[dD]$|(?i:code)$")
_CONSTANT_NOTE = "Constant in the training rows."
_ID_NOTE = "Looks like an id: nearly every row has a unique value."


def summarize(estimator: Any, X: Any = None) -> pd.DataFrame:
    """Report the inferred type, the training statistics and the importance of each column.

    Parameters
    ----------
    estimator : estimator
        A fitted ``KerasMPGRegressor``, alone or inside any nesting of ``Pipeline``,
        search and ``TransformedTargetRegressor``.
    X : array-like of shape (n_samples, n_features), default=None
        New rows to compare with the training rows, in the format that ``estimator.predict``
        accepts.

    Returns
    -------
    DataFrame
        One row for each input column, indexed by name. Unknown entries are missing values.

        - ``read_as``: a short description of the inferred type.
        - ``used``: whether the column can affect a prediction.
        - ``importance``: its fraction of ``feature_importances_``.
        - ``missing``: the fraction of missing values in the training rows.
        - ``low``, ``high``: the training range of numbers and dates, in the original units.
        - ``levels``: the number of categories, excluding missing values.
        - ``missing_now``, ``outside``: only if ``X`` is passed. The fraction of its rows with a
          missing value, and the fraction outside the training range or with an unseen category.
        - ``note``: reports an ID column, a constant column, possible target leakage, category
          codes that were read as numbers, an ``oob_score_`` near or below 0, and values of
          ``X`` for which ``predict`` would warn.
    """
    _, steps, regressor = unwrap_regressor(estimator)
    fit_state = regressor._get_fit_state()
    input_names = get_input_names(*steps, regressor)
    columns = [_TracedColumn(name, fit_state.profile) for name in input_names]
    importances = regressor.feature_importances_
    for source in trace_outputs(steps, get_input_names(regressor)):
        is_used = fit_state.predictor.is_used[source.outputs].any()
        importance = importances[source.outputs].sum() / len(source.columns)
        for index in source.columns:
            columns[index].sources.append(source)
            columns[index].is_used |= bool(is_used)
            columns[index].importance += importance
    records = [
        {
            "used": column.is_used,
            "importance": column.importance,
            "missing": np.nan if steps else 0.0,  # A user's imputer does not record the fraction.
            **_summarize_training_data(column),
        }
        for column in columns
    ]
    if fit_state.oob_score < _MIN_OOB_SCORE and fit_state.loss_name != "quantile":
        poor_fit_note = (
            f"The fit explains almost no variance: oob_score_ is {fit_state.oob_score:.3f}."
        )
        for record in records:
            record["note"] = record["note"] or poor_fit_note

    fields = list(_TRAINING_FIELDS)
    if X is not None:
        fields += ["missing_now", "outside"]
        X = convert_records(X, estimator)
        with suppress_row_warnings(), collect_missing_values() as missing_values:
            X_transformed = check_predict_input(regressor, apply_steps(steps, X))
        drift_notes: dict[int | None, str] = {
            drift.input: f" In X, it {drift.change}"
            for drift in find_drift(fit_state, X_transformed)
        }
        # A text vectorizer takes a list of documents, which has no columns.
        is_documents = bool(steps) and hasattr(steps[0], "build_analyzer")
        new_columns = []
        if not (issparse(X) or is_documents):
            has_names = set(input_names) <= set(getattr(X, "columns", ()))
            new_columns = get_columns(X, input_names if has_names else None)
        for record, column, new_data in zip_longest(records, columns, new_columns):
            record |= _summarize_new_data(column, new_data, missing_values, X_transformed)
            record["note"] = (record["note"] + drift_notes.get(column.value_index, "")).strip()
    original_names = [column.original_name for column in columns]
    return pd.DataFrame(records, index=original_names, columns=[*fields, "note"])


@dataclass
class _TracedColumn:
    """An input column, with what the pipeline steps and the regressor recorded about it."""

    name: str
    profile: Profile | None
    sources: list[Source] = field(default_factory=list)
    is_used: bool = False
    importance: float = 0.0

    @property
    def exclusive_sources(self) -> list[Source]:
        """The sources that derive from this column only."""
        return [source for source in self.sources if len(source.columns) == 1]

    @cached_property
    def value_source(self) -> Source | None:
        return next((source for source in self.exclusive_sources if source.value is not None), None)

    @property
    def value_index(self) -> int | None:
        """The index of the regressor input that holds the column's numeric value."""
        return self.value_source.value if self.value_source else None

    @cached_property
    def profile_index(self) -> int | None:
        """The index of ``value_index`` in ``profile.inputs``."""
        inputs = self.profile.inputs.tolist() if self.profile else []
        return inputs.index(self.value_index) if self.value_index in inputs else None

    @cached_property
    def step_and_index(self) -> tuple[Any, int]:
        """The step that parsed or encoded the column, and the column's index in its input."""
        readers = (source.reader for source in self.exclusive_sources if source.reader)
        return next(readers, (None, 0))

    @property
    def original_name(self) -> Hashable:
        """scikit-learn does not record non-string column names, but a ``_ColumnStep`` does."""
        step, index = self.step_and_index
        recorded_name = step.labels_[index] if getattr(step, "labels_", None) else self.name
        return self.name if isinstance(recorded_name, str) else recorded_name

    @property
    def encoding(self) -> Any:
        """The fitted encoding, if a ``_ColumnStep`` encoded the column."""
        step, index = self.step_and_index
        return step.columns_[index] if isinstance(step, _ColumnStep) else None

    @property
    def categorical_encoding(self) -> CategoricalEncoding | None:
        if isinstance(self.encoding, CategoricalEncoding):
            return self.encoding
        return getattr(self.encoding, "categories", None)

    @property
    def missing_fraction(self) -> float:
        """The fraction of missing values that ``encoding`` recorded, or 0."""
        return getattr(self.encoding, "missing_fraction", 0)

    @cached_property
    def categories(self) -> list[Any] | None:
        if self.categorical_encoding:
            return [
                category
                for category in self.categorical_encoding.categories
                if category not in (MISSING_CATEGORY, RARE_CATEGORY)
            ]
        step, index = self.step_and_index
        if hasattr(step, "categories_"):
            return [category for category in step.categories_[index] if not pd.isna(category)]
        return None

    @property
    def training_range(self) -> np.ndarray | None:
        """The minimum and maximum of the regressor input at ``value_index``."""
        if self.missing_fraction == 1:
            return None
        if self.profile and self.profile_index is not None:
            return self.profile.quantiles[[0, -1], self.profile_index]
        if isinstance(self.encoding, TemporalEncoding) and self.value_index is not None:
            return np.array([0.0, 1.0])  # Elapsed time is scaled to this range.
        return None

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Undo the scaling of ``values``, or return NaN if the inverse is unknown."""
        if self.value_source is None or self.value_source.inverses is None:
            return values * np.nan
        for inverse in self.value_source.inverses:
            values = inverse(values)
        # Remove the rounding error of the round trip.
        magnitude = np.abs(np.nan_to_num(values)).max() or 1
        return np.array([round(value, 12 - int(np.log10(magnitude))) for value in values.tolist()])


def _summarize_training_data(column: _TracedColumn) -> dict[str, Any]:
    record: dict[str, Any] = {"note": ""}
    if column.categories is not None:
        category_count = len(column.categories)
        record["read_as"] = f"{category_count:,} levels"
        record["levels"] = category_count
        record["note"] = _get_categorical_note(column, category_count)
    elif column.value_index is not None:
        record["read_as"] = "numbers"
        if column.profile and column.profile_index is not None:
            record["note"] = _get_numeric_note(column, column.profile, column.profile_index)
    else:
        record["read_as"] = "transformed" if column.sources else "dropped"
    if column.encoding:
        step, index = column.step_and_index
        fraction = step._missing_fractions[index]
        is_unknown = fraction == UNKNOWN_MISSING_FRACTION and not hasattr(step, "n_samples_seen_")
        record["read_as"] = column.encoding.describe()
        record["missing"] = np.nan if is_unknown else fraction
    if column.training_range is not None:
        bounds = column.inverse_transform(column.training_range)
        record["low"], record["high"] = _convert_to_original_type(bounds, column.encoding)
    return record


def _summarize_new_data(
    column: _TracedColumn,
    new_data: ColumnData | None,
    missing_values: dict[Hashable, MissingValues],
    X_transformed: Matrix,
) -> dict[str, float]:
    is_missing = np.zeros(X_transformed.shape[0], bool)
    if new_data is not None:
        recorded = missing_values.get(new_data.name)
        is_missing = recorded.rows if recorded else new_data.codes == len(new_data.counts) - 1
    bounds = column.training_range
    if bounds is not None and column.value_index is not None:
        values = to_dense(X_transformed[:, [column.value_index]])[:, 0]
        is_outside = (values < bounds[0]) | (values > bounds[1])
    elif column.categories is not None and new_data is not None:
        if column.categorical_encoding:
            new_categories = get_categories(new_data, column.categorical_encoding.variants)
        else:
            new_categories = new_data.unique_values
        is_outside = ~pd.Index(new_categories, dtype=object).isin(column.categories)[new_data.codes]
    else:
        return {"missing_now": is_missing.mean()}
    return {"missing_now": is_missing.mean(), "outside": (is_outside & ~is_missing).mean()}


def _convert_to_original_type(bounds: np.ndarray, encoding: Any) -> list[Any]:
    """Return ``bounds`` as timestamps, timedeltas or numbers, depending on ``encoding``."""
    if isinstance(encoding, TemporalEncoding):
        seconds = encoding.start + bounds * encoding.span
    elif getattr(encoding, "dates", None):
        seconds = bounds * DAY
    elif getattr(encoding, "durations", None) and not any(encoding.medians):
        return list(pd.to_timedelta(bounds, "D").round("ms"))
    else:
        return sorted(bounds.tolist())
    return list(pd.to_datetime(seconds.round().astype("datetime64[s]")))


def _get_categorical_note(column: _TracedColumn, category_count: int) -> str:
    is_pooled = bool(column.categorical_encoding and column.categorical_encoding.is_pooled)
    if category_count == 1 and not is_pooled and not column.missing_fraction:
        return _CONSTANT_NOTE
    row_count = column.profile.row_count if column.profile else 0
    is_unique = row_count > 0 and category_count >= _MIN_ID_UNIQUE_FRACTION * row_count
    all_are_rare = is_pooled and not category_count
    return _ID_NOTE if is_unique or all_are_rare else ""


def _get_numeric_note(column: _TracedColumn, profile: Profile, index: int) -> str:
    low, *_, high = profile.quantiles[:, index]
    if low == high:
        # Whether the value is missing may still be informative.
        return "" if 0 < column.missing_fraction < 1 else _CONSTANT_NOTE
    if profile.target_correlation[index] > _LEAKAGE_CORRELATION:
        return "Possible target leakage. Check that the column is available at prediction time."
    values = column.inverse_transform(np.array([low, low + profile.step[index], high]))
    encoding = column.encoding
    is_date = isinstance(encoding, TemporalEncoding) or getattr(encoding, "dates", None)
    if is_date or (values % 1).any():
        return ""
    has_code_name = bool(_CODE_NAME_PATTERN.search(column.name))
    distinct_count = profile.distinct_counts[index]
    if distinct_count >= _MIN_ID_UNIQUE_FRACTION * profile.sample_count:
        is_row_number = (
            distinct_count == profile.sample_count and np.ptp(values) < 2 * profile.row_count
        )
        return _ID_NOTE if has_code_name or is_row_number else ""
    is_unordered = profile.is_code_like[index] and not np.isin(values, _YEARS).all()
    if distinct_count > 2 and (has_code_name or is_unordered):
        return "Looks like codes, but was read as numbers. If so, list it in `categorical`."
    return ""
