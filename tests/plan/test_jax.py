"""JAX jobs on the simulated GPU, against whole runs there."""

import pytest

from benchmarks.plan_simulated import whole_run

ERROR = 0.03  # The median that the docs claim.

FLAX = """
    import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
    from flax.training import train_state

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(64, (3, 3), name="stem")(x))
            x = nn.avg_pool(x, (8, 8), (8, 8)).reshape(len(x), -1)
            return nn.Dense(10)(nn.relu(nn.Dense(256, name="wide")(x)))

    @jax.jit
    def train_step(state, images, labels):
        def loss_of(params):
            logits = state.apply_fn({"params": params}, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), loss

    images, labels = np.ones((5120, 32, 32, 1), "float32"), np.zeros(5120, "int32")
    key = jax.random.key(0)
    params = jax.jit(Net().init)(key, images[:1])["params"]
    state = train_state.TrainState.create(apply_fn=Net().apply, params=params, tx=optax.adam(1e-3))
    del params
    for epoch in range(5):
        order = jax.random.permutation(jax.random.fold_in(key, epoch), len(images))
        assert sorted(order.tolist()) == list(range(5120))
        for rows in order.reshape(int(jnp.ceil(5120 / 256)), 256):
            state, loss = train_step(state, images[rows], labels[rows])
        print(float(loss))
"""


def test_a_flax_loop_gets_real_indices_and_the_peak_of_a_whole_run(plan, job):
    answer = plan(FLAX, "--gpu", "T4")
    assert (answer["fits"], answer["simulated"], answer["batch_size"]) == (True, True, 256)
    assert answer["calls"][0]["name"] == "train_step"
    # A new kernel may be handed a chunk of up to twice its size, so it is small beside the peak.
    kernel = 4 * 4 * 64 * 256 * 4  # The step does not donate its state, so it has two of each.
    assert answer["by_layer"]["wide"] == pytest.approx(2 * 3 * kernel, rel=0.002)
    assert answer["by_kind"]["optimizer"] == pytest.approx(2 * 2 * kernel, rel=0.02)
    peak = whole_run(job / "train.py")
    assert answer["peak_bytes"] == pytest.approx(peak, rel=ERROR)
    assert answer["workspace_bytes"] == kernel
    assert whole_run(job / "train.py", answer["required_bytes"])


def test_a_loop_whose_steps_differ_in_size_is_sampled(plan):
    script = """
        import jax, numpy as np

        step = jax.jit(lambda x: x @ x.T)
        for number in range(1000):
            step(np.ones((4096 if 400 < number < 700 else 256, 8), "float32"))
    """
    assert plan(script, "--gpu", "T4")["peak_bytes"] > 4 * 4096**2


def test_keras_on_jax_keeps_to_the_fraction_that_the_script_sets(plan):
    script = """
        import os
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"
        import keras, numpy as np

        wide = keras.layers.Dense(4096, name="wide")
        many_small = [keras.layers.PReLU() for _ in range(100)]  # Their updates are simplified.
        model = keras.Sequential([keras.Input((4096,)), wide, *many_small])
        model.compile("adam", "mse")
        x = np.ones((640, 4096), "float32")
        model.fit(x, x, epochs=100)
        np.random.choice(4096, p=model.predict(x[:1])[0])
    """
    answer = plan(script, "--memory", "2GiB", KERAS_BACKEND="jax")
    assert (answer["fits"], answer["limit_bytes"], answer["batch_size"]) == (True, 1 << 30, 32)
    assert answer["by_layer"]["wide"] == pytest.approx(3 * 4 * 4096**2, rel=0.01)


def test_with_no_simulated_gpu_a_loop_of_its_own_is_refused_rather_than_trained(run_plan):
    script = """
        import jax

        while True:
            jax.grad(lambda x: x * x)(1.0)
    """
    done = run_plan(script, "--device", "cpu")
    assert done.returncode == 2
    assert "train.py:4" in done.stderr and "leave out --device cpu" in done.stderr
