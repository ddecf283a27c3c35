"""Each framework's own CUDA build, on the simulated GPU. The checks are in on_card/."""

import os

import pytest


def test_pytorch_allocates_as_on_a_card(check):
    check("pytorch_memory.py", "--gpu A100 --cards 2")


def test_pytorch_has_real_values_for_small_tensors(check):
    check("pytorch_small_values.py", "--gpu T4")


def test_pytorch_has_real_values_everywhere_on_request(check):
    check("pytorch_real_values.py", "--gpu A100 --real-values")


@pytest.mark.parametrize("card", ["V100", "L4", "B300"])
def test_pytorch_runs_on_a_card_that_it_has_no_kernels_of_its_own_for(check, card):
    check("pytorch_any_card.py", f"--gpu {card}")


def test_libraries_with_kernels_of_their_own_run(check, tmp_path):
    check("pytorch_libraries.py", "--gpu H100", env=os.environ | {"TRITON_HOME": str(tmp_path)})


def test_tensorflow_allocates_from_its_own_pool(check):
    variables = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"}  # An import of JAX would hide the dump.
    check("tensorflow_memory.py", "--gpu T4 --cards 2 --memory 1GiB", env=variables)


def test_tensorflows_other_allocator_counts_and_is_refused(check):
    variables = os.environ | {"TF_GPU_ALLOCATOR": "cuda_malloc_async"}
    check("tensorflow_malloc_async.py", "--memory 1GiB", env=variables)


def test_jax_allocates_from_its_own_pool(check):
    check("jax_memory.py", "--gpu A100")
