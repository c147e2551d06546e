import copy
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from keras import callbacks
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit, cross_validate

X, y = make_nonlinear_data(noise=1)
y = 1000 * y + 5000


class Recorder(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events = []

    def on_train_begin(self, logs=None):
        self.events.append("begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.events.append(epoch)

    def on_epoch_end(self, epoch, logs=None):
        self.events.append(dict(logs))
        self.model.stop_training = epoch == 1

    def on_train_end(self, logs=None):
        self.events.append("end")


def test_hooks_run_in_order_on_a_fresh_copy_and_can_stop():
    recorder = Recorder()
    model = make_plain_regressor(callbacks=[recorder]).fit(X, y).fit(X, y)
    first, second = pd.DataFrame(model.history_).to_dict("records")
    assert model.callbacks_[0].events == ["begin", 0, first, 1, second, "end"]
    assert recorder.events == []


def test_passive_callbacks_do_not_change_predictions():
    no_op = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: None)
    early_stopping = callbacks.EarlyStopping(patience=1000)
    assert_array_equal(
        make_regressor(callbacks=[no_op, early_stopping]).fit(X, y).predict(X),
        make_regressor().fit(X, y).predict(X),
    )


@pytest.mark.parametrize("make_model", [make_plain_regressor, make_regressor])
def test_early_stopping_restores_the_best_weights(make_model):
    settings = {"epochs": 500, "learning_rate": 0.01, "patience": 2, "min_delta": 0}
    early_stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model = make_model(callbacks=[early_stopping], early_stopping=False, **settings).fit(X, y)
    assert model.best_epoch_ == np.argmin(model.history_["val_loss"]) == model.n_iter_ - 3
    truncated = make_model(early_stopping=False, **settings | {"epochs": model.best_epoch_ + 1})
    assert_allclose(model.predict(X), truncated.fit(X, y).predict(X))


def test_csv_logger(tmp_path):
    model = make_plain_regressor(callbacks=[callbacks.CSVLogger(tmp_path / "log.csv")]).fit(X, y)
    assert_allclose(
        pd.read_csv(tmp_path / "log.csv")[list(model.history_)], pd.DataFrame(model.history_)
    )


@pytest.mark.parametrize(
    "scheduler",
    [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate if epoch < 2 else 0.0),
        callbacks.ReduceLROnPlateau(factor=0.0, patience=1, min_delta=1e12),
    ],
)
def test_learning_rate_change_applies_only_to_the_current_fit(scheduler):
    losses = make_plain_regressor(callbacks=[scheduler]).fit(X, y).history_["val_loss"]
    assert losses[0] != losses[1] == losses[-1]
    assert len(set(make_plain_regressor().fit(X, y).history_["val_loss"])) == 20


def test_best_checkpoint_matches_estimator_predictions(tmp_path):
    checkpoint = callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    model = make_regressor(callbacks=[checkpoint], patience=3).fit(X, y)
    assert_allclose(
        keras.saving.load_model(tmp_path / "best.keras")(X)[:, 0], model.predict(X), rtol=1e-4
    )


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.LambdaCallback(on_train_batch_end=print),
        callbacks.TensorBoard(update_freq="batch"),
        callbacks.ModelCheckpoint("never.keras", save_freq=5),
    ],
)
def test_batch_hooks_raise(callback):
    with pytest.raises(ValueError, match=r"batch.*to_scikeras\(\)"):
        make_plain_regressor(callbacks=[callback]).fit(X, y)


def test_cleared_callbacks_leave_no_keras_in_the_pickle():
    model = make_plain_regressor(callbacks=[callbacks.EarlyStopping()]).fit(X, y)
    assert b"keras.src" in pickle.dumps(model)
    assert b"keras.src" not in pickle.dumps(model.set_params(callbacks=None))


@pytest.mark.parametrize("monitor", ["val_mae", "val_mse"])
def test_auto_mode_minimizes_error_metrics(monitor):
    early_stopping = callbacks.EarlyStopping(monitor, patience=2, restore_best_weights=True)
    model = make_plain_regressor(callbacks=[early_stopping], epochs=500, learning_rate=0.01)
    model.fit(X, y)
    assert model.best_epoch_ == np.argmin(model.history_[monitor]) == model.n_iter_ - 3


class ModelInspector(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            logs["extra"] = 7

    def on_train_end(self, logs=None):
        self.history = self.model.history.history
        self.scores = self.model.evaluate(X, y, verbose=0)


@pytest.mark.parametrize("split", [0, 0.2])
def test_history_includes_callback_logs_and_model_proxy_evaluates(split):
    settings = {"epochs": 3, "validation_split": split, "loss": "mae", "warm_start": True}
    model = make_plain_regressor(
        callbacks=[make_halving_scheduler(), ModelInspector()], **settings
    ).fit(X, y)
    inspector = model.callbacks_[1]
    errors = model.predict(X) - y
    assert model.history_["learning_rate"] == pytest.approx([0.0005, 0.00025, 0.000125])
    assert inspector.history["loss"] == model.history_["loss"]
    mae = np.abs(errors).mean()
    assert_allclose(inspector.scores, [mae, mae, np.square(errors).mean()], rtol=1e-4)
    model.set_params(callbacks=None, epochs=1).fit(X, y)
    assert_array_equal(model.history_["extra"], [np.nan, 7, np.nan, np.nan])


def test_builtin_callbacks_with_skippable_batch_hooks_run(tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    builtin_callbacks = [
        callbacks.TensorBoard(tmp_path),
        callbacks.TerminateOnNaN(),
        callbacks.ProgbarLogger(),
    ]
    make_plain_regressor(callbacks=builtin_callbacks, epochs=3, verbose=2).fit(X, y)
    accumulator = events.EventAccumulator(str(tmp_path / "validation")).Reload()
    assert [event.step for event in accumulator.Tensors("epoch_mae")] == [0, 1, 2]
    assert "Epoch 3/3" in capsys.readouterr().out


def test_backup_resumes_an_interrupted_fit(tmp_path):
    X, y = make_nonlinear_data(noise=0.5)

    def interrupt_fit(epoch, logs):
        if epoch == 15:
            raise InterruptedError

    backup = callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(InterruptedError):
        make_plain_regressor(
            callbacks=[backup, callbacks.LambdaCallback(on_epoch_begin=interrupt_fit)]
        ).fit(X, y)
    resumed = make_plain_regressor(callbacks=[backup]).fit(X, y)
    uninterrupted = make_plain_regressor().fit(X, y)
    # The optimizer state and the row shuffling are reset, so the losses differ slightly.
    assert_allclose(resumed.history_["val_loss"], uninterrupted.history_["val_loss"][15:], rtol=0.1)
    assert uninterrupted.history_["val_loss"][0] > 1.1 * resumed.history_["val_loss"][0]


class Counter:
    count = 0


class CountingCallback(callbacks.Callback):
    def __init__(self, shared_counter):
        super().__init__()
        self._shared_counter = shared_counter
        self.local_counter = Counter()

    def on_epoch_end(self, epoch, logs=None):
        self._shared_counter.count += 1
        self.local_counter.count += 1
        self.model.stop_training = self.local_counter.count >= 2


def test_folds_share_constructor_arguments_but_not_callback_state():
    shared_counter = Counter()
    estimator = make_plain_regressor(callbacks=[CountingCallback(shared_counter)])
    results = cross_validate(estimator, X, y, cv=3, return_estimator=True)
    assert [model.n_iter_ for model in results["estimator"]] == [2, 2, 2]
    assert shared_counter.count == 6


def make_halving_scheduler():
    return callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


def test_warm_start_keeps_the_scheduled_rate_until_learning_rate_changes():
    def get_learning_rate(model):
        logger = callbacks.LearningRateScheduler(lambda epoch, rate: rate)
        continued = copy.deepcopy(model).set_params(callbacks=[logger]).fit(X, y)
        return continued.history_["learning_rate"][-1]

    model = make_plain_regressor(callbacks=[make_halving_scheduler()], epochs=2, warm_start=True)
    model.fit(X, y).fit(X, y)
    assert get_learning_rate(model) == pytest.approx(0.001 / 16)
    model = pickle.loads(pickle.dumps(model.set_params(callbacks=None)))
    assert get_learning_rate(model.fit(X, y).fit(X, y)) == pytest.approx(0.001 / 16)
    model.set_params(learning_rate=0.002).fit(X, y)
    assert get_learning_rate(model) == pytest.approx(0.002)


def test_refit_after_temporal_split_uses_the_scheduled_rates():
    scheduler = callbacks.LearningRateScheduler(lambda epoch, rate: 0.004 if epoch < 2 else 0.0)
    split = TimeSeriesSplit(5)
    scheduled = make_plain_regressor(callbacks=[scheduler], epochs=4, validation_split=split)
    scheduled.fit(X, y)
    expected = make_plain_regressor(learning_rate=0.004, epochs=2, validation_split=split).fit(X, y)
    assert scheduled.history_["learning_rate"] == pytest.approx([0.004, 0.004, 0, 0])
    assert_array_equal(scheduled.predict(X), expected.predict(X))
