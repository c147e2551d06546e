"""Training stays on the first CPU device, whichever device TensorFlow would choose."""

from conftest import run_python


def test_fit_and_export_ignore_the_default_device():
    code = """
        import numpy as np, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        devices = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, devices)
        from skmpg import KerasMPGRegressor

        # As on a host with a GPU, a new thread's default device is not the first CPU.
        import threading
        run_thread = threading.Thread.run
        def run_on_second_device(thread):
            with tf.device("/CPU:1"):
                run_thread(thread)
        threading.Thread.run = run_on_second_device

        X = np.random.default_rng(0).normal(size=(3000, 4))
        with tf.device("/CPU:1"):
            model = KerasMPGRegressor(epochs=3, random_state=0).fit(X, X[:, 0] ** 2)
            devices = {weight.value.device[-5:] for weight in model.model_.weights}
        print(model.score(X, X[:, 0] ** 2) > 0.5, *devices)
    """
    output, _ = run_python(code, env={"OMP_NUM_THREADS": "2"})
    assert output == "True CPU:0\n"
