"""What a plan costs for large models and for many ranks: python -m benchmarks.plan_large [NAME]...

The models come from a mock hub on loopback, with Llama 3's shapes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.plan.mock_hub import llama_files, serving

IMPORTS = """
import sys, torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments
"""
TRAINING = """
options = {"dtype": torch.bfloat16}
if "4-bit" in sys.argv:
    options["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
if "4-bit" in sys.argv:
    model = prepare_model_for_kbit_training(model)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (20_000, 1024))]
settings = TrainingArguments("out", per_device_train_batch_size=2, bf16=True, report_to=[])
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
trainer.save_model("final")
"""
TORCHRUN = ["--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=8"]
JOBS = {
    "lora": ["train.py", "mock/8b"],
    "qlora": ["train.py", "mock/8b", "4-bit"],
    "qlora-70b": ["train.py", "mock/70b", "4-bit"],
    "8-ranks": [*TORCHRUN, "train.py", "mock/8b"],
    "512-ranks": [*TORCHRUN, "--nnodes=64", "train.py", "mock/8b"],
}
MODELS = {
    "mock/8b": llama_files(32, 4096, 14336, 32, 128256, shards=4),
    "mock/70b": llama_files(80, 8192, 28672, 64, 128256, shards=30),
}


def measure(words, **options):
    """Its output, seconds, CPU seconds and most RAM. Pages that forks share count once."""
    began, cpu, most = time.perf_counter(), {}, 0
    with tempfile.TemporaryFile() as output:
        top = psutil.Popen([sys.executable, *words], stdout=output, **options)
        while top.poll() is None:
            ram = 0
            with suppress(psutil.Error):
                for process in [top, *top.children(recursive=True)]:
                    cpu[process.pid] = sum(process.cpu_times()[:2])
                    ram += process.memory_full_info().pss
            most = max(most, ram)
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                top.wait(0.3)
        output.seek(0)
        return output.read(), time.perf_counter() - began, sum(cpu.values()), most


def main(names):
    with serving(MODELS) as hub, tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(IMPORTS + TRAINING)
        options = {"cwd": folder, "env": os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": folder}}
        _, import_seconds, import_cpu, _ = measure(["-c", IMPORTS], **options)
        print(f"The imports take {import_seconds:.1f} s and {import_cpu:.1f} CPU s.\n")
        print("| Job | Peak GiB | What-ifs | Seconds | CPU seconds | RAM GB | Fetched MB | Load |")
        for name in names:
            hub.sent, planning = 0, ["-m", "snugfit", "plan", "--json", "--gpu", "A100 80GB"]
            printed, seconds, cpu, ram = measure([*planning, *JOBS[name]], **options)
            plan = json.loads(printed)
            print(
                f"| {name} | {plan['peak_bytes'] / 2**30:.2f} | {len(plan['what_ifs'])} "
                f"| {seconds - import_seconds:.0f} | {cpu - import_cpu:.0f} | {ram / 1e9:.2f} "
                f"| {hub.sent / 1e6:.1f} | {os.getloadavg()[0]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or JOBS)
