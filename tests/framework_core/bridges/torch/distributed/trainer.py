"""transformers' Trainer under torchrun. It knows nothing of the SDK."""

import copy
import sys

import torch
import transformers

STEPS, RANKS = 20, 2

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 24}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
whole, words = copy.deepcopy(model), torch.randint(24, (8, 6))

arguments = transformers.TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=len(words) // RANKS,  # so every step sees all the data
    max_steps=STEPS,
    learning_rate=0.01,
    adam_epsilon=1e-4,
    lr_scheduler_type="constant",
    logging_steps=1,
    disable_tqdm=True,
    report_to="none",
)
rows = [{"input_ids": row, "labels": row} for row in words]
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history[:STEPS]]
losses.append(trainer.evaluate()["eval_loss"])

optimizer = torch.optim.AdamW(whole.parameters(), lr=0.01, eps=1e-4, weight_decay=0)
expected = []
for _ in losses:
    (loss := whole(words, labels=words).loss).backward()
    torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    expected.append(loss.item())
assert expected[-1] < expected[0] * 0.7
torch.testing.assert_close(losses, expected, atol=1e-4, rtol=0)
(device,) = {x.device for x in model.parameters()}
sys.stdout.write(f"{type(trainer.model_wrapped).__name__} on {device}\n")
torch.distributed.destroy_process_group()
