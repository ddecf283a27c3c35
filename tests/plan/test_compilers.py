"""XLA and Grappler trade time for memory when a step is too large, so they must see the limit."""

from benchmarks.plan_simulated import whole_run
from snugfit.records.sizes import GIB


def test_xla_recomputes_a_jax_step_into_the_pool(plan, job):
    script = """
        import jax, jax.numpy as jnp
        def loss(w, x):
            for _ in range(16):
                x = x + jax.nn.gelu(x @ w) @ w.T
            return x.sum()
        jax.jit(jax.grad(loss))(jnp.ones((512, 2048)), jnp.ones((16384, 512))).block_until_ready()
    """
    answer = plan(script, "--memory", "3GiB")
    assert answer["fits"]
    assert any("XLA recomputes" in caveat for caveat in answer["caveats"])
    assert whole_run(job / "train.py", 3 * GIB)


def test_grappler_swaps_a_graphs_activations_to_the_host(plan):
    script = """
        import tensorflow as tf
        shapes = (3, 3, 64, 256), (3, 3, 256, 64)
        blocks = [[tf.Variable(tf.ones(shape)) for shape in shapes] for _ in range(16)]
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                for up, down in blocks:
                    x += tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(x, up, 1, "SAME")), down, 1, "SAME")
                loss = tf.reduce_mean(x)
            return tape.gradient(loss, blocks)
        step(tf.ones((8, 128, 128, 64)))
    """
    # Each block keeps a narrow and a wide tensor, and a gradient takes two more wide ones.
    on_a_large_card = 4 * 8 * 128 * 128 * (16 * (64 + 256) + 2 * 256)
    assert plan(script, "--memory", "2GiB")["peak_bytes"] < on_a_large_card
