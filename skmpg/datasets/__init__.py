"""The two datasets that the examples use."""

import os
from importlib.resources import files
from pathlib import Path

import pandas as pd
from sklearn.utils import Bunch

__all__ = ["fetch_insurance", "load_auto_mpg"]

_INSURANCE_URL = (
    "https://raw.githubusercontent.com/stedy/Machine-Learning-with-R-datasets/"
    "ff933238d9c30da179b7e3ad4b6ca938d67efc53/insurance.csv"
)
_INSURANCE_SHA256 = "505c1cbc2e63d0363bac59501563df2530aadf4cdb9cfee226f4ef32f5468281"
# pooch waits 1 s and then 2 s between attempts, so a download without a network fails quickly.
_MAX_RETRIES = 2


def load_auto_mpg(*, return_X_y: bool = False) -> Bunch | tuple[pd.DataFrame, pd.Series]:
    """Load the bundled fuel economy of 398 cars from 1970 to 1982.

    The rows are sorted by year, so shuffle them to cross-validate. Six horsepower
    values are missing.

    Parameters
    ----------
    return_X_y : bool, default=False
        Return ``(data, target)`` instead of a ``Bunch``.

    Returns
    -------
    Bunch or tuple of (DataFrame, Series)
        The ``Bunch`` has ``data``, ``target`` (mpg), ``frame`` (both together),
        ``feature_names``, ``target_names`` and ``DESCR``.

    Examples
    --------
    >>> X, y = load_auto_mpg(return_X_y=True)
    >>> X.shape, y.name
    ((398, 7), 'mpg')
    """
    origin_dtype = pd.CategoricalDtype(["USA", "Europe", "Japan"])
    with (files(__name__) / "auto_mpg.csv").open("rb") as file:
        frame = pd.read_csv(file, dtype={"origin": origin_dtype})
    description = (
        "Auto MPG. R. Quinlan (1993), UCI Machine Learning Repository, "
        "doi:10.24432/C5859H, CC BY 4.0."
    )
    return _build_dataset(frame, "mpg", description, return_X_y)


def fetch_insurance(
    *, data_home: str | os.PathLike[str] | None = None, return_X_y: bool = False
) -> Bunch | tuple[pd.DataFrame, pd.Series]:
    """Load 1,338 simulated medical insurance bills, downloading them once.

    The data is from Brett Lantz's *Machine Learning with R*. It has no clear
    license, so it is not bundled.

    Parameters
    ----------
    data_home : path, default=None
        The directory in which ``insurance.csv`` is cached. The default is
        ``$SKMPG_DATA``, or else the user's cache directory. If the file already exists,
        nothing is written.
    return_X_y : bool, default=False
        Return ``(data, target)`` instead of a ``Bunch``.

    Returns
    -------
    Bunch or tuple of (DataFrame, Series)
        As for :func:`load_auto_mpg`. The target is ``charges``.
    """
    import pooch  # Slow to import, and only needed here.

    data_directory = data_home or os.environ.get("SKMPG_DATA") or pooch.os_cache("skmpg")
    path = Path(data_directory).expanduser() / "insurance.csv"
    if not path.exists():
        try:
            pooch.Pooch(
                path.parent,
                base_url="",
                registry={path.name: _INSURANCE_SHA256},
                urls={path.name: _INSURANCE_URL},
                retry_if_failed=_MAX_RETRIES,
            ).fetch(path.name)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not download the insurance data ({error}). Download "
                f"{_INSURANCE_URL} manually and save it as {path}."
            ) from error
    elif pooch.file_hash(str(path)) != _INSURANCE_SHA256:
        # It may be the user's own file, so it is never overwritten.
        raise OSError(
            f"{path} is not the expected file: its SHA-256 differs. Move or delete it to "
            f"download it again, or replace it manually with {_INSURANCE_URL}."
        )
    dtypes = dict.fromkeys(["sex", "smoker", "region"], "category")
    description = "Simulated insurance charges. Brett Lantz, Machine Learning with R."
    return _build_dataset(pd.read_csv(path, dtype=dtypes), "charges", description, return_X_y)


def _build_dataset(
    frame: pd.DataFrame, target_name: str, description: str, return_X_y: bool
) -> Bunch | tuple[pd.DataFrame, pd.Series]:
    X = frame.drop(columns=target_name)
    y = frame[target_name].copy()
    if return_X_y:
        return X, y
    return Bunch(
        data=X,
        target=y,
        frame=frame,
        feature_names=list(X.columns),
        target_names=[target_name],
        DESCR=description,
    )
