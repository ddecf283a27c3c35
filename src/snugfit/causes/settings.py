"""The exact line or variable that does a thing, in each framework, version and language."""

from snugfit.records.incident import Incident

# The first key that applies is used: the language and dialect, the dialect, then the framework.
_SETTINGS: dict[str, dict[str, str]] = {
    "growth": {
        "tf1": "config = tf.ConfigProto(); config.gpu_options.allow_growth = True, passed to the "
        "Session",
        "r tf1": "config <- tf$ConfigProto(); config$gpu_options$allow_growth <- TRUE; "
        "k_set_session(tf$Session(config = config))",
        "r": 'Sys.setenv(TF_FORCE_GPU_ALLOW_GROWTH = "true") before library(keras)',
        "tensorflow": "TF_FORCE_GPU_ALLOW_GROWTH=true",
        "jax": "XLA_PYTHON_CLIENT_PREALLOCATE=false, or XLA_PYTHON_CLIENT_MEM_FRACTION=.70",
        "pytorch": "torch.cuda.empty_cache() before the failing call, or "
        "torch.cuda.set_per_process_memory_fraction(0.9)",
        "onnxruntime": 'the CUDA provider\'s "gpu_mem_limit" option',
    },
    "cap": {
        "tf1": "per_process_gpu_memory_fraction in the session's ConfigProto",
        "tensorflow": "memory_limit in set_logical_device_configuration, or "
        "per_process_gpu_memory_fraction",
        "jax": "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "pytorch": "torch.cuda.set_per_process_memory_fraction",
        "onnxruntime": 'the CUDA provider\'s "gpu_mem_limit" option',
    },
    "defragment": {
        "tf1": "leave allow_growth off, and make the largest tensors first",
        "tensorflow": "TF_GPU_ALLOCATOR=cuda_malloc_async",
        "jax": "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async",
        "torch1": "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128",
        "pytorch": "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "onnxruntime": 'the CUDA provider\'s "arena_extend_strategy": "kSameAsRequested"',
    },
    "one piece": {
        "tf1": "remove allow_growth from the session's ConfigProto",
        "tensorflow": "remove set_memory_growth and TF_FORCE_GPU_ALLOW_GROWTH",
        "jax": "unset XLA_PYTHON_CLIENT_PREALLOCATE",
    },
    "half precision": {
        "tf1": "wrap the optimizer in tf.train.experimental.enable_mixed_precision_graph_rewrite "
        "(1.14 or later)",
        "r": 'tf$keras$mixed_precision$set_global_policy("mixed_float16")',
        "keras3": 'keras.mixed_precision.set_global_policy("mixed_float16")',
        "tensorflow": 'tf.keras.mixed_precision.set_global_policy("mixed_float16")',
        "jax": "dtype=jnp.bfloat16 in the layers",
        "pytorch": 'with torch.autocast("cuda", dtype=torch.bfloat16) around the forward pass',
    },
    "recompute": {
        "tf1": "tf.contrib.layers.recompute_grad",
        "tensorflow": "tf.recompute_grad, around blocks with no dropout",
        "jax": "jax.checkpoint",
        "pytorch": "torch.utils.checkpoint.checkpoint",
    },
    "accumulate": {
        "keras3": "the optimizer's gradient_accumulation_steps",
        "jax": "optax.MultiSteps",
        "pytorch": "several backward() calls for each optimizer.step()",
    },
    "plain optimizer": {
        "r": "optimizer_sgd() with no momentum",
        "tensorflow": "keras.optimizers.SGD() with no momentum",
        "jax": "optax.sgd, or optax.adafactor",
        "pytorch": "torch.optim.SGD with no momentum, or torch.optim.Adafactor",
    },
    "stream data": {
        "tf1": "feed a placeholder one batch at a time, rather than a Variable or constant",
        "r": "pass fit() a generator, or a tfdatasets pipeline",
        "tensorflow": 'with tf.device("CPU"): data = tf.data.Dataset.from_tensor_slices((x, y))'
        ".batch(n), and scale with NumPy or in .map()",
        "jax": "keep it as a NumPy array, and pass slices of it",
        "pytorch": "use a DataLoader, and call .to(device) on each batch",
    },
    "release": {
        "r": "k_clear_session()",
        "tf1": "keras.backend.clear_session(), or tf.reset_default_graph() and a new Session,",
        "tensorflow": "del model; keras.backend.clear_session(); gc.collect()",
        "jax": "del on the old state, and donate_argnums in jax.jit,",
        "pytorch": "del model, optimizer; gc.collect()",
    },
    "detach": {
        "tensorflow": "value.numpy()",
        "jax": "jax.device_get(value)",
        "pytorch": "loss.item() or value.detach().cpu()",
    },
    "hide gpu": {
        "r": 'Sys.setenv(CUDA_VISIBLE_DEVICES = "") before library(keras)',
        "": 'CUDA_VISIBLE_DEVICES=""',
    },
    "gpu build": {
        "tf1": "pip install tensorflow-gpu, with the CUDA and cuDNN versions that it was built for",
        "tensorflow": 'pip install "tensorflow[and-cuda]" (on Windows, inside WSL2)',
        "jax": 'pip install -U "jax[cuda12]"',
        "pytorch": "install the CUDA build that pytorch.org lists for your driver",
        "onnxruntime": "pip install onnxruntime-gpu in place of onnxruntime",
    },
    "more detail": {
        "tensorflow": "the whole log from a run with TF_CPP_MIN_LOG_LEVEL=0, from the device lines "
        "to the end of the traceback",
        "jax": "the whole log from a run with TF_CPP_MIN_LOG_LEVEL=0, with its traceback",
        "pytorch": "the whole traceback, or a snapshot: call "
        "torch.cuda.memory._record_memory_history() at the start, and "
        'torch.cuda.memory._dump_snapshot("oom.pickle") on the error',
        "onnxruntime": "the input shapes, and nvidia-smi's output during the run",
        "": "the job's whole output, standard error included",
    },
}


def setting(topic: str, incident: Incident) -> str | None:
    framework = incident.framework or ""
    dialect = incident.dialect or ""
    if dialect.startswith("torch") != (framework == "pytorch") or framework == "jax":
        dialect = ""  # Another framework was imported beside the one that failed.
    language = incident.language if framework in ("tensorflow", "") else ""
    keys = (f"{language} {dialect}", language, dialect, framework)
    choices = _SETTINGS[topic]
    return next((choices[key] for key in keys if key and key in choices), choices.get(""))


def how(action: str, topic: str, incident: Incident) -> str:
    """An action as a sentence, with its setting where one is known."""
    line = setting(topic, incident)
    return f"{action}: {line}." if line else f"{action}."
