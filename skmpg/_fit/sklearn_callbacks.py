"""Report a fit and its epochs to the callbacks of ``sklearn.callback``, added in version 1.9."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRouter

from skmpg._base.parameters import Settings
from skmpg._model.predictor import Predictor
from skmpg._model.state import FitState

_BEGIN_HOOK = "on_fit_task_begin"
_END_HOOK = "on_fit_task_end"


@dataclass
class EpochReporter:
    """Runs each epoch as a subtask of the fit's ``CallbackContext``."""

    context: Any
    arguments: dict[str, Any]  # Passed to every hook: `estimator`, `X` and `y`.
    metadata: dict[str, dict[str, Any]]  # Keyed by hook name.
    settings: Settings
    _epoch_context: Any = None

    def begin_epoch(self) -> None:
        self._epoch_context = self.context.subcontext("epoch")
        self._epoch_context.call_on_fit_task_begin(
            **self.arguments, metadata=self.metadata[_BEGIN_HOOK]
        )

    def end_epoch(
        self, epoch: int, logs: dict[str, float], make_predictor: Callable[[], Predictor]
    ) -> bool:
        """Return whether a callback requests that training stop."""

        def make_fitted_attributes() -> dict[str, Any]:
            state = FitState(
                predictor=make_predictor(),
                intervals=None,
                history={key: [value] for key, value in logs.items()},
                validation_indices=[],
                best_epoch=0,
                loss_name="",
                is_target_1d=np.ndim(self.arguments["y"]) == 1,
            )
            return {"_fitted": state, "_transient": {}, "n_iter_": epoch + 1}

        return self._epoch_context.call_on_fit_task_end(
            **self.arguments,
            metadata=self.metadata[_END_HOOK],
            reconstruction_attributes=make_fitted_attributes,
        )


def _has_routed_callbacks(routing: Any) -> bool:
    """Return whether an estimator's ``routing`` lists a callback, as it does from version 1.10."""
    if not isinstance(routing, MetadataRouter):
        return False
    return any(name == "callback" and list(route.router) for name, route in routing)


def _route_hook_metadata(routing: Any, sample_weight: Any) -> dict[str, dict[str, Any]]:
    """Return the ``metadata`` argument of each hook, keyed by hook name."""
    metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
    if isinstance(routing, MetadataRouter) and get_config()["enable_metadata_routing"]:
        # From version 1.10, metadata that no callback requests for a hook is an error.
        return routing.route_params(caller="fit", params=metadata)["callback"]
    return {_BEGIN_HOOK: metadata, _END_HOOK: metadata}


try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:

    class CallbackReportingMixin:
        """A no-op mixin for scikit-learn versions without ``sklearn.callback``."""

        @contextmanager
        def _report_fit(self, settings: Settings, X: Any, y: Any, weight: Any) -> Iterator[Any]:
            yield None

else:

    class CallbackReportingMixin(CallbackSupportMixin):  # type: ignore[no-redef]
        """A mixin that adds ``set_callbacks`` to an estimator."""

        # Reporting has a cost in each epoch, so it is skipped if no callback is registered.
        # Version 1.9 propagates callbacks through `set_callbacks`, which sets this attribute.
        # Version 1.10 bypasses that method, and lists the callbacks in the metadata routing.
        _has_listeners = False

        def set_callbacks(self, *callbacks: Any) -> Self:
            """Set scikit-learn's callbacks, such as ``ProgressBar`` and ``ScoringMonitor``."""
            super().set_callbacks(*callbacks)
            self.__dict__.pop("_has_listeners", None)
            if callbacks:
                self._has_listeners = True
            return self

        def __sklearn_clone__(self) -> Self:
            cloned = super().__sklearn_clone__()
            if self._has_listeners:
                cloned._has_listeners = True
            return cloned

        @contextmanager
        def _report_fit(self, settings: Settings, X: Any, y: Any, weight: Any) -> Iterator[Any]:
            """Run a fit as the root task. Yield its ``EpochReporter``, or None if no callbacks."""
            routing = self.get_metadata_routing()
            has_callbacks = self._has_listeners or _has_routed_callbacks(routing)
            metadata = _route_hook_metadata(routing, weight if has_callbacks else None)
            arguments = {"estimator": self, "X": X, "y": y}
            try:
                context = self._init_callback_context(max_subtasks=settings.epochs)
                context.call_on_fit_task_begin(**arguments, metadata=metadata[_BEGIN_HOOK])
                reporter = EpochReporter(context, arguments, metadata, settings)
                yield reporter if has_callbacks else None
                context.call_on_fit_task_end(
                    **arguments, metadata=metadata[_END_HOOK], reconstruction_attributes={}
                )
            finally:
                # This calls the callbacks' teardown. As a decorator of `fit`, it would add a stack
                # frame on some versions only, and the `stacklevel` of warnings would be wrong.
                with_callbacks(lambda estimator: None)(self)
