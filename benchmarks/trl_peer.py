"""TRL's PPO trainer, with the sizes of `language.Config`'s defaults. It needs the `trl` extra."""

import time
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np


def seconds_per_update(
    name: str, prompts: list[str], adapts_critic: bool, updates: int
) -> list[float]:
    """Time `updates` updates after a first. The critic trains an adapter, or all its weights."""
    import datasets
    import peft
    import transformers
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    def adapter(**options: Any) -> Any:
        return peft.LoraConfig(
            r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, **options
        )

    def scorer() -> Any:
        return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    critic = scorer()
    if adapts_critic:
        peft.inject_adapter_in_model(adapter(), critic)
        critic.score.requires_grad_(True)
    with TemporaryDirectory() as folder:
        settings = PPOConfig(
            output_dir=folder,
            total_episodes=32 * (updates + 1),
            per_device_train_batch_size=16,
            gradient_accumulation_steps=2,
            num_mini_batches=2,
            num_ppo_epochs=2,
            response_length=16,
            temperature=1.0,
            num_sample_generations=0,
            # Its defaults here suit a GPU, and would slow it down on a CPU.
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
        )
        PPOTrainer(
            settings,
            tokenizer,
            model=transformers.AutoModelForCausalLM.from_pretrained(name),
            ref_model=None,
            reward_model=scorer(),
            train_dataset=datasets.Dataset.from_dict({"input_ids": tokenizer(prompts).input_ids}),
            value_model=critic,
            callbacks=[Clock()],
            peft_config=adapter(task_type="CAUSAL_LM"),
        ).train()
    return np.diff(ends).tolist()
