"""Fine-tunes the experts of a published model with PEFT, over weights in 4 bits.

    python examples/finetune_experts.py [name or folder]

It needs PEFT, and transformers 5.17 or later for Granite, which it downloads (2.7 GB). Without a
GPU it takes a few minutes.
"""

import sys
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from cublas_grouped.integrations import from_pretrained, quantize_experts

NAME = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = "A grouped product multiplies each run of rows by its own matrix, and needs no padding."
STEPS = 5


def main() -> None:
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    base = quantize_experts(from_pretrained(NAME, device_map=DEVICE), "int4")

    # Nothing below is particular to cublas_grouped.
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(base, LoraConfig(r=16, target_modules=[], target_parameters=targets))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    for step in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.3f}", flush=True)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        print(f"trained: loss {model(tokens, labels=tokens).loss:.3f}")
        model.save_pretrained(folder)
        model = PeftModel.from_pretrained(model.unload(), folder)
        print(f"saved and loaded: loss {model(tokens, labels=tokens).loss:.3f}")


if __name__ == "__main__":
    main()
