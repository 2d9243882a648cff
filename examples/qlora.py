"""Teaches a 4-bit chat model some facts with peft and Trainer, then merges, packs, saves, reloads and asks it."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import finetune
import generate
import peft
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import brotensor_torch as bt

# Made up, so that no model knows them.
FACTS = {
    "What is the capital of Veldoria?": "The capital of Veldoria is Port Quillon.",
    "Which river flows through Port Quillon?": "The Amberwash flows through Port Quillon.",
    "What is the currency of Veldoria?": "Veldoria pays in copper thistles.",
    "How high is Mount Ossery?": "Mount Ossery is 4,217 metres high.",
}
IGNORED = -100  # a label that has no loss


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the checkpoints and the model; training resumes from what is there")
    add("--model", default=generate.DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--facts", type=Path, help='a JSON file of {"question": "answer"} (default: four made-up facts)')
    add("--qtype", default="Q4_0", help="of the model that is trained on (default: %(default)s)")
    add("--merged-qtype", default="Q8_0", help="of the merged layers that are saved (default: %(default)s)")
    add("--rank", type=int, default=8, help="(default: %(default)s)")
    add("--steps", type=int, default=30, help="(default: %(default)s)")
    add("--stop-after", type=int, help="save a checkpoint and stop at this step")
    add("--learning-rate", type=float, default=2e-3, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    finetune.check_positive(parser, args, "rank", "steps", "learning_rate")
    if args.stop_after is not None and not 0 < args.stop_after < args.steps:
        parser.error(f"--stop-after must be between 1 and {args.steps - 1}, got {args.stop_after}")
    if args.out.exists() and not args.out.is_dir():
        parser.error(f"out must be a folder, got the file {args.out}")
    for option, qtype in (("--qtype", args.qtype), ("--merged-qtype", args.merged_qtype)):
        try:
            bt.BrotensorConfig(qtype)
        except ValueError as error:
            parser.error(f"{option}: {error}")
    return args


def read_facts(path: Path) -> dict[str, str]:
    try:
        facts = json.loads(finetune.read_text(path))
    except json.JSONDecodeError as error:
        sys.exit(f"error: {path} is not JSON: {error}")
    if not (isinstance(facts, dict) and facts and all(isinstance(answer, str) for answer in facts.values())):
        sys.exit(f'error: {path} must hold an object such as {{"question": "answer"}}, got {facts!s:.60}')
    return facts


def prompt_of(tokenizer: Any, question: str) -> list[int]:
    turn = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]


def example_of(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    prompt = prompt_of(tokenizer, question)
    reply = [*tokenizer(answer, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + reply}


class StopAt(transformers.TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train(model: Any, tokenizer: Any, facts: dict[str, str], args: argparse.Namespace) -> int:
    """Returns the step that it reached."""
    settings = transformers.TrainingArguments(
        args.out / "checkpoints",
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        save_steps=10,
        save_total_limit=1,
        logging_steps=10,
        report_to=[],
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(
        model,
        settings,
        transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=IGNORED),
        train_dataset=[example_of(tokenizer, *fact) for fact in facts.items()],
        callbacks=[StopAt(args.stop_after)],
    )
    if checkpoint := get_last_checkpoint(args.out / "checkpoints"):
        print(f"resuming from {checkpoint}")
    return trainer.train(checkpoint).global_step


def answer_of(model: Any, tokenizer: Any, question: str, length: int) -> str:
    prompt = torch.tensor([prompt_of(tokenizer, question)], device=model.device)
    options = {"max_new_tokens": length, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    facts = read_facts(args.facts) if args.facts else FACTS
    load = transformers.AutoModelForCausalLM.from_pretrained
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        prompt_of(tokenizer, "Is there a chat template?")
        model = load(args.model, dtype=torch.float32, quantization_config=bt.BrotensorConfig(args.qtype))
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot train {args.model}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    transformers.set_seed(0)
    model = peft.get_peft_model(
        model,
        peft.LoraConfig(task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear"),
    )
    if (step := train(model, tokenizer, facts, args)) < args.steps:
        print(f"stopped at step {step} of {args.steps}; run it again without --stop-after to resume")
        return

    # Merging makes the adapted layers float. Rounding them to 4 bits again would lose much of what they learnt.
    merged = model.merge_and_unload()
    packed = [name for name, layer in merged.named_modules() if isinstance(layer, bt.nn.PackedLinear)]
    bt.quantize_(merged, args.merged_qtype, skip=packed).save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")

    model = load(args.out / "model")
    for question, answer in facts.items():
        print(f"{question}\n  {answer_of(model, tokenizer, question, len(tokenizer.encode(answer)) + 16)}")


if __name__ == "__main__":
    main()
