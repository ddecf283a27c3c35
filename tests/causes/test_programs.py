"""Trainers, servers and applications: the cause, and the first fix in the user's own terms."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.causes.advice import facts_of, values_of
from snugfit.causes.case import Case
from snugfit.causes.programs import all_programs
from snugfit.logs.scan import KEYWORDS
from snugfit.logs.sieve import MOST_KEYWORDS
from snugfit.records.incident import Incident
from tests.samples import torch_error

LIB = "/env/site-packages"
LINEAR = f"{LIB}/torch/nn/modules/linear.py:forward"
TRAINER = (
    "run.py:main",
    f"{LIB}/transformers/trainer.py:train",
    f"{LIB}/transformers/trainer.py:training_step",
)
EVALUATE = (*TRAINER[:2], f"{LIB}/transformers/trainer.py:evaluation_loop")
GENERATE = ("chat.py:main", f"{LIB}/transformers/generation/utils.py:generate")
MOVE = f"{LIB}/torch/nn/modules/module.py:to"
GGML = "ggml_backend_cuda_buffer_type_alloc_buffer: allocating {}.00 MiB on device 0: cudaMalloc failed: out of memory\n"
CARD = "llama_model_load_from_file_impl: using device CUDA0 (NVIDIA GeForce RTX 4090) - {} MiB free\nprint_info: n_layer = 79\n"
BUDGET = "total_gpu_memory (24.00GiB) x gpu_memory_utilization ({})\nModel loading took {} GiB\nValueError: No available memory for the cache blocks.\n"
TACTIC = "[W] [TRT] Requested amount of GPU memory (4000000000 bytes) could not be allocated.\n"
TRITON = "out of resource: shared memory, Required: 131072, Hardware limit: 101376."


def stack(*frames):
    return torch_error(1, 1, 1, 1, *frames).partition("torch.OutOfMemoryError")[0]


def full(asked, *frames, total=24):
    return torch_error(asked, total - 0.6, 0.1, 0.01, *frames, total=total)


def windows(asked, used, free, idle=0.1):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total capacity of 12.00 GiB of which {free} GiB is free. "
        f"Of the allocated memory {used} GiB is allocated by PyTorch, and {idle} GiB is reserved by PyTorch but unallocated.\n"
    )


def shared(*pids):
    listed = "".join(f"Process {pid} has 7.70 GiB memory in use. " for pid in pids)
    return windows(0.1, 7.3, 0.05).replace("12.00", "23.50").replace("Of the", f"{listed}Of the")


CASES = {
    "Trainer": ("activations", "per_device_train_batch_size=4", "per_device_eval_batch_size=32,\nper_device_train_batch_size=8,\n" + full(1, *TRAINER, LINEAR)),
    "Trainer at a batch of one": ("activations", "gradient_checkpointing=True", "Instantaneous batch size per device = 1\n" + full(1, *TRAINER, LINEAR)),
    "Trainer evaluating": ("activations", "per_device_eval_batch_size", full(3, *EVALUATE, LINEAR)),
    "Trainer's logits": ("leak", "preprocess_logits_for_metrics", full(3, *EVALUATE, f"{LIB}/transformers/trainer_pt_utils.py:nested_concat")),
    "Trainer's optimizer": ("model-state", "paged_adamw_8bit", full(0.1, *TRAINER, f"{LIB}/torch/optim/adam.py:_init_group")),
    "LLaMA-Factory": ("activations", "cutoff_len", full(2, "/app/llamafactory/cli.py:main", *TRAINER[1:], LINEAR)),
    "kohya": ("activations", "--train_batch_size", full(0.05, "/sd-scripts/train_network.py:train", LINEAR)),
    "DeepSpeed": ("model-state", '"offload_optimizer": {"device": "cpu"}', full(9, f"{LIB}/deepspeed/runtime/zero/stage_1_and_2.py:initialize_optimizer_states")),
    "validation": ("activations", "no_grad", full(0.02, "t.py:main", "t.py:validate", LINEAR)),
    "a long prompt": ("activations", "shorter prompts", full(4, *GENERATE, LINEAR)),
    "a large model generating": ("model-state", "load_in_4bit", full(0.05, *GENERATE, LINEAR)),
    "a long answer": ("kv-cache", "max_new_tokens", full(0.05, *GENERATE, f"{LIB}/transformers/cache_utils.py:update")),
    "a pipeline": ("model-state", "enable_model_cpu_offload", full(0.1, f"{LIB}/diffusers/pipelines/pipeline_utils.py:to", MOVE)),
    "resuming": ("model-state", "map_location", full(0.1, "t.py:main", f"{LIB}/torch/serialization.py:load")),
    "bitsandbytes": ("model-state", "Restart", "ValueError: Some modules are dispatched on the CPU or the disk."),
    "ComfyUI": ("activations", "VAE Decode (Tiled)", "- **Node Type:** VAEDecode\ntorch.OutOfMemoryError: Allocation on device \n"),
    "ComfyUI loading": ("model-state", "--lowvram", stack("/ComfyUI/comfy/model_patcher.py:load", MOVE) + "torch.OutOfMemoryError: Allocation on device \n"),
    "web UI": ("model-state", "--medvram", full(0.02, "/sd/modules/processing.py:process_images", LINEAR, total=4)),
    "vLLM's context": ("kv-cache", "--max-model-len 17000", "ValueError: To serve at least one request with the model's max seq len (40960), (5.62 GiB KV cache is needed, which is larger than the available KV cache memory (2.40 GiB). Based on the available memory, the estimated maximum model length is 17472."),
    "vLLM's low fraction": ("kv-cache", "--gpu-memory-utilization 0.67", BUDGET.format(0.5, 14)),
    "vLLM's large weights": ("kv-cache", "--tensor-parallel-size", BUDGET.format(0.9, 22.5)),
    "vLLM beside a desktop": ("other-process", "--gpu-memory-utilization 0.82", "ValueError: Free memory on device cuda:0 (20.0/24.0 GiB) on startup is less than desired"),
    "vLLM's graphs": ("activations", "--enforce-eager", full(0.02, f"{LIB}/vllm/worker/model_runner.py:capture_model", LINEAR)),
    "vLLM loading": ("model-state", "--tensor-parallel-size", full(0.4, f"{LIB}/vllm/model_executor/layers/linear.py:create_weights")),
    "SGLang's fraction": ("kv-cache", "--mem-fraction-static 0.83", "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.7. Raise --mem-fraction-static above 0.773"),
    "SGLang serving": ("kv-cache", "--max-running-requests", "RuntimeError: Decode out of memory. Try to lower your batch size."),
    "TGI": ("activations", "--max-batch-prefill-tokens 2048", "RuntimeError: Not enough memory to handle 4096 prefill tokens."),
    "llama.cpp's weights": ("model-state", "-ngl 40 of its 80", CARD.format(23600) + GGML.format(40000) + "llama_model_load: error loading model: unable to allocate CUDA0 buffer\n"),
    "llama.cpp's cache": ("kv-cache", "-c 25000", CARD.format(23600) + "CUDA0 model buffer size = 18576.00 MiB\nn_ctx = 100000\n" + GGML.format(16000) + "failed to allocate buffer for kv cache\n"),
    "llama.cpp's graph": ("activations", "-ub 256", "n_ubatch = 512\nggml_gallocr_reserve_n: failed to allocate Vulkan0 buffer of size 4757131264\n"),
    "llama.cpp on a busy card": ("other-process", "nvidia-smi", CARD.format(2000) + GGML.format(4000)),
    "llama.cpp retrying": ("not-a-failure", "Nothing", GGML.format(4000) + "main: model loaded\n"),
    "Ollama": ("model-state", "num_gpu", "Error: llama runner process has terminated: cudaMalloc failed: out of memory"),
    "Ollama's RAM": ("host-ram", "num_ctx", "Error: model requires more system memory (9.1 GiB) than is available (4.0 GiB)"),
    "TensorRT": ("activations", "--maxShapes", TACTIC + "[E] Engine could not be created from network\n"),
    "TensorRT skipping": ("not-a-failure", "Nothing", TACTIC + "[I] Engine built in 27.5 sec.\n"),
    "Triton": ("on-chip-memory", "num_stages", f"OutOfResources: {TRITON}"),
    "Triton tuning": ("not-a-failure", "Nothing", f"{TRITON} Reducing block sizes may help.. \nIgnoring this choice.\n"),
    "a TPU kernel": ("on-chip-memory", "blocks", "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem. Used 40.0M of 16.0M vmem."),
    "NCCL": ("library-workspace", "empty_cache", "NCCL WARN Cuda failure 2 'out of memory'"),
    "NCCL's /dev/shm": ("host-ram", "--shm-size", "NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9637892 bytes"),
    "ranks out of step": ("corrupt-size", "same collectives", torch_error(4000, 2, 0, 20, f"{LIB}/torch/distributed/distributed_c10d.py:broadcast_object_list")),
    "torchrun's kill": ("host-ram", "own copy", "Loading checkpoint shards:  40%| 2/5\nfailed (exitcode: -9) local_rank: 1\n"),
    "DeepSpeed's kill": ("host-ram", "nvme", "[launch.py:325:sigkill_handler] ['python'] exits with return code = -9\n"),
    "cuDF": ("dataset-on-device", "dask_cudf", stack(f"{LIB}/cudf/io/csv.py:read_csv") + "MemoryError: std::bad_alloc: CUDA error at: cuda_memory_resource.hpp:68: cudaErrorMemoryAllocation"),
    "CuPy's cap": ("pool-limit", "CUPY_GPU_MEMORY_LIMIT", "OutOfMemoryError: Out of memory allocating 1,024 bytes (allocated so far: 2,048 bytes, limit set to: 2,048 bytes)."),
    "XGBoost": ("dataset-on-device", "QuantileDMatrix", "XGBoostError: bad_alloc: cudaErrorMemoryAllocation: out of memory\n- Free memory: 1000000\n- Requested memory: 900000000\n"),
    "Paddle": ("activations", "batch", stack(f"{LIB}/paddle/nn/layer/conv.py:forward") + "MemoryError: \n\nOut of memory error on GPU 0. Cannot allocate 1.5GB memory on GPU 0, 15.5GB memory has been allocated and available memory is only 211.25MB."),
    "Arc": ("oversized-tensor", "under 4.00 GiB", "XPU out of memory. Tried to allocate 4.50 GiB. GPU 0 has a total capacity of 15.11 GiB."),
    "a commit limit": ("host-ram", "page file", windows(0.2, 3, 7.5)),
    "a cap that is not stated": ("pool-limit", "set_per_process_memory_fraction", torch_error(0.2, 3, 0.1, 20)),
    "holes on Windows": ("fragmentation", "max_split_size_mb", windows(1, 7, 0, idle=4)),
    "own workers": ("other-process", "own workers", shared(501, 502, 503)),
    "strangers": ("other-process", "stop that job", shared(501, 90210)),
    "only the last line of code": ("activations", "batch", "Variable._execution_engine.run_backward(\n" + full(0.5).partition("\n")[2]),
    "evaluating through compute_loss": ("activations", "per_device_eval_batch_size", full(3, *EVALUATE, f"{LIB}/transformers/trainer.py:compute_loss", LINEAR)),
    "a replica of DataParallel": ("activations", "per_device_train_batch_size", stack(*TRAINER) + "Original " + full(1, LINEAR)),
    "faster-whisper": ("model-state", "compute_type", stack(f"{LIB}/faster_whisper/transcribe.py:__init__") + "RuntimeError: CUDA failed with error out of memory"),
    "a small XLA program": ("unknown", "", "XlaRuntimeError: Out of memory while trying to allocate 4194304 bytes.\nparameter allocation: 8.00MiB\ntemp allocation: 0B\n"),
    "a search for a batch size": ("not-a-failure", "Nothing", "CUDA out of memory. Tried to allocate 2.00 GiB\nAutoBatch: Using batch-size 12 for CUDA:0\n"),
    "a bar that goes on": ("not-a-failure", "Nothing", " 10%|# | 10/100 [00:10<01:30, 1.0it/s]\nCUDA out of memory in a metric\n 50%|# | 50/100 [00:50<00:50, 1.0it/s]\n"),
    "vLLM by its worker's name": ("activations", "--gpu-memory-utilization", "(VllmWorker rank=1 pid=9) " + full(0.05).partition("\n")[2]),
    "pinned memory in any library": ("pinned-host", "ulimit -l", "RuntimeError: failed to cudaHostAlloc 268435456 bytes (error 2 out of memory)"),
    "a launcher's kill at the start": ("host-ram", "more RAM", "failed (exitcode: -9) local_rank: 0\n" + stack(f"{LIB}/torch/distributed/run.py:main")),
    "LMDeploy's weights": ("model-state", "--tp", "RuntimeError: [TM][ERROR] CUDA runtime error: out of memory /src/utils/memory_utils.cu:40"),
    "LMDeploy's cache": ("kv-cache", "--cache-max-entry-count", "[TM][ERROR] CUDA runtime error: out of memory /src/core/allocator.cc:50"),
    "a trainer waking vLLM": ("kv-cache", "slept", stack(f"{LIB}/vllm/worker.py:wake_up") + "RuntimeError: CUDA Error: out of memory at /csrc/cumem_allocator.cpp:60"),
    "Faiss's index": ("dataset-on-device", "Shard", "alloc fail type FlatData dev 0 space Device stream 0 size 3000000000 bytes (cudaMalloc error out of memory [2])"),
    "Faiss's scratch space": ("library-workspace", "setTempMemory", "failed to cudaMalloc 1610612736 bytes (error 2 out of memory)"),
    "AlphaFold": ("activations", "TF_FORCE_UNIFIED_MEMORY", "Could not predict a1. Not Enough GPU memory? RESOURCE_EXHAUSTED: Out of memory while trying to allocate 900000000 bytes."),
    "MLX": ("oversized-tensor", "Split", "[metal::malloc] Attempting to allocate 20000000000 bytes which is greater than the maximum allowed buffer size"),
    "ms-swift": ("activations", "--per_device_train_batch_size", full(2, f"{LIB}/swift/cli/sft.py:main", *TRAINER[1:], LINEAR)),
    "Ray's kill": ("host-ram", "fewer workers", "(raylet) 2 Workers (tasks / actors) killed due to memory pressure (OOM)"),
    "a pointer read as a size": ("corrupt-size", "extensions", full(131000.5)),
    "XLA's pinned memory": ("pinned-host", "Pass less", "E0000 Failed to allocate 4.00GiB (4294967296 bytes) of pinned host memory: CUDA_ERROR_OUT_OF_MEMORY\nAborted (core dumped)"),
    "ComfyUI's bare heading": ("activations", "width and height", "got prompt\n!!! Exception during processing !!! Allocation on device \n"),
    "merging adapters": ("model-state", "Save only the adapter", full(0.3, "t.py:main", f"{LIB}/peft/tuners/lora/model.py:merge_and_unload")),
    "RMM's cap": ("pool-limit", "maximum_pool_size", "MemoryError: std::bad_alloc: RMM failure at: pool_memory_resource.hpp:200: Maximum pool size exceeded"),
    "an error quoted above its worker's traceback": ("activations", "--gpu-memory-utilization", "CUDA out of memory. Tried to allocate 2.00 MiB.\n" + re.sub(r"(?m)^(?=.)", "(Worker pid=7) ", stack(f"{LIB}/vllm/model.py:forward"))),
    "a tenth of a small card": ("activations", "Halve the batch", torch_error(0.5, 3.3, 0.1, 0.1, total=3.8)),
    "the first barrier": ("other-process", "nvidia-smi", stack(f"{LIB}/torch/distributed/distributed_c10d.py:barrier") + "RuntimeError: CUDA error: out of memory"),
    "web UI by its footer": ("activations", "COMMANDLINE_ARGS", full(6) + "Torch active/reserved: 1/2 MiB, Sys VRAM: 3/4 MiB"),
    "a skipped batch": ("not-a-failure", "Nothing", "| WARNING: ran out of memory, skipping batch\n"),
    "a program with no reader": ("host-ram", "smaller input", "fatal: Out of memory, malloc failed (tried to allocate 1048576000 bytes)"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_cause_and_the_first_fix(name):
    cause, fix, log = CASES[name]
    diagnosis = snugfit.explain(log)
    assert (diagnosis.cause, diagnosis.failed) == (cause, cause != "not-a-failure")
    assert fix in diagnosis.fixes[0].action


def test_each_is_found_in_the_middle_of_a_long_log():
    filler = "reading shard of the corpus\n" * 30_000
    assert len(set(KEYWORDS)) <= MOST_KEYWORDS
    for name, (cause, _, log) in CASES.items():
        assert snugfit.explain(f"{filler}{log}\n{filler}").cause == cause, name


def said(log):
    diagnosis = snugfit.explain(log)
    return " ".join([*(fix.action for fix in diagnosis.fixes), *diagnosis.bring])


@pytest.mark.parametrize(
    "name", [name for name in CASES if re.match("vLLM|SG|TGI|lla|Oll|Comfy|web|Tensor", name)]
)
def test_a_user_with_no_script_gets_no_code_and_no_training_advice(name):
    assert not re.search(
        r"snugfit (plan|fit)|torch\.|optimizer|accumulation|checkpointing", said(CASES[name][2])
    )


@pytest.mark.parametrize(
    ("total", "context", "expected"),
    [(79.2, "", "bf16=True"), (14.7, "", "fp16=True"), (79.2, "bf16=True,\n", None)],
)
def test_mixed_precision_is_the_cards_own_and_only_where_it_is_not_on(total, context, expected):
    found = re.search(r"\w+16=True", said(context + full(2, *TRAINER, LINEAR, total=total)))
    assert (found and found[0]) == expected


def test_plan_and_fit_are_suggested_only_where_they_work():
    log = full(2, "/t/train.py:train", LINEAR)
    assert "snugfit fit SCRIPT" in said(log)
    assert "snugfit fit -- COMMAND" in said(re.sub(r"(?m)^(?=.)", "[rank1]: ", log))
    loading = full(2, "/t/chat.py:main", "/v/site-packages/torch/nn/modules/module.py:_apply")
    assert "snugfit fit SCRIPT" in said(loading)
    assert "snugfit" not in said(log.replace("/t/", "C:\\t\\"))
    assert "snugfit" not in said(log.replace("CUDA out", "HIP out"))


@pytest.mark.parametrize(
    ("where", "fits"), [("[[node net/conv/Conv2D]]", True), ("[Op:Conv2D]", False)]
)
def test_fit_is_suggested_for_tensorflow_only_under_tf_function(where, fits):
    log = f"Created device /device:GPU:0\nOOM when allocating tensor with shape[64,256,256,64] and type float {where}"
    assert ("snugfit fit" in said(log)) == fits


def test_a_traceback_is_asked_for_only_where_there_is_none():
    assert "traceback" in said(full(0.02))
    assert "traceback" not in said(full(0.02, "t.py:main"))


def test_what_is_free_on_the_card_is_not_called_a_hole_in_the_pool():
    diagnosis = snugfit.explain(torch_error(1.95, 5.3, 0.1, 1.88, LINEAR, total=7.8))
    assert (diagnosis.cause, diagnosis.notes, diagnosis.shares) == ("activations", (), ())


def test_use_beyond_the_card_is_called_spilling():
    assert "spilled 8.00 GiB" in snugfit.explain(windows(0.05, 20, 0)).summary


def test_an_error_with_no_reader_is_quoted_with_its_sizes_and_its_memory():
    line = "render: out of GPU memory, requested 1.50 GB with 300 MB free"
    diagnosis = snugfit.explain(f"starting\n{line}\n")
    assert (diagnosis.cause, diagnosis.failed, diagnosis.evidence) == (
        "unknown",
        True,
        ((2, line),),
    )
    assert (diagnosis.request.bytes, diagnosis.device.free_bytes) == (3 << 29, 300 << 20)
    assert "GPU memory" in diagnosis.summary


@pytest.mark.parametrize(
    "line",
    ["If you see CUDA out of memory, lower the batch.", "    except torch.cuda.OutOfMemoryError:"],
)
def test_advice_and_source_code_are_not_failures(line):
    assert snugfit.explain(line).failed is False


def test_rmm_calls_other_cuda_errors_a_bad_alloc_too():
    log = "MemoryError: std::bad_alloc: CUDA error at: rmm/a.hpp:70: cudaErrorIllegalAddress"
    assert snugfit.explain(f"{stack('t.py:main')}{log}").cause == "unknown"


def test_a_refusal_that_was_handled_hides_no_later_death():
    handled = "CUDA out of memory, skipping batch\n"
    assert snugfit.explain(f"{handled}saving\nKilled\n").cause == "host-ram"
    assert snugfit.explain(handled + full(2, LINEAR)).cause == "activations"


def test_a_heading_without_figures_takes_those_of_the_error_below_it():
    assert (
        snugfit.explain("CUDA out of memory in my job\n" + full(2, LINEAR)).request.bytes == 2 << 30
    )


@pytest.mark.parametrize(
    "frame",
    [
        "File ~/env/torch/nn/modules/module.py:1174, in Module.to(self, *args)",
        "[/env/torch/nn/modules/module.py](https://localhost:8080/#) in to(self)",
        "env/torch/nn/modules/module.py:1174: in to",
        "│ C:\\My Env\\torch\\nn\\modules\\module.py:1174 in      │\n│ to    │",
    ],
)
def test_the_frames_of_notebooks_and_of_rich_give_the_phase(frame):
    assert snugfit.explain(full(0.1).replace("last):\n", f"last):\n{frame}\n")).phase == "loading"


def test_every_row_names_only_facts_and_values_that_exist():
    case = Case(Incident())
    for program in all_programs().values():
        assert program.inherits in (None, *all_programs())
        for row in (row for rows in program.rows.values() for row in rows):
            assert row.keys() <= {"do", "else", "where", "when", "unless", "lossy"}
            assert {*row.get("when", ()), *row.get("unless", ())} <= facts_of(case).keys()
            assert row["do"].format_map(values_of(case))
            re.compile(row.get("where", ""))


@given(
    st.lists(st.sampled_from([log for _, _, log in CASES.values()]), min_size=1, max_size=3),
    st.randoms(),
)
@settings(max_examples=150)
def test_mixed_logs_with_any_figures_get_an_answer_with_no_blank_in_it(logs, random):
    def other(figure):
        return random.choice([figure[0], figure[0], "0", "1", "9" * 19])

    diagnosis = snugfit.explain(re.sub(r"\d+", other, "\n".join(logs)))
    assert not re.search(
        r"None\b|\{\w+\}| -\d",
        " ".join([diagnosis.summary, *(fix.action for fix in diagnosis.fixes)]),
    )


@pytest.mark.parametrize(
    "line",
    [
        "ArrowMemoryError: realloc of size 8589934592 failed",
        "OpenBLAS error: Memory allocation still failed after 10 retries",
        "RuntimeError: UR backend returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)",
        "OSError: [WinError 1455] Die Auslagerungsdatei ist zu klein",
        "Error: the scene needs more GPU memory than there is",
        "zsh: killed     python train.py",
    ],
)
def test_an_error_about_memory_is_never_denied(line):
    diagnosis = snugfit.explain(f"starting\n{line}\ndone\n")
    assert (diagnosis.request.bytes or diagnosis.evidence[0].line) in (2, 8589934592)
    assert diagnosis.failed and diagnosis.fixes


def test_a_notice_about_memory_is_no_failure():
    assert snugfit.explain("This setting needs more memory, but is faster.").failed is False
