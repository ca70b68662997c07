import pytest
import torch
from kernels import Mode, kernelize
from tiny import NAME, TEXTS, WORDS, close, places, products
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
    pipeline,
)

IDS = torch.randint(5, len(WORDS), (16, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row[0] % 2} for row in IDS]


@pytest.mark.parametrize(
    "how", [{}, {"device": NAME}, {"device": 0}, {"device_map": "auto"}], ids=str
)
def test_pipeline(bert, how):
    ours = pipeline("text-classification", bert, **how)
    theirs = pipeline("text-classification", bert, device="cpu")
    assert (places(ours.model), ours.device.type, places(theirs.model)) == ({NAME}, NAME, {"cpu"})
    close(*([x["score"] for x in run(TEXTS, batch_size=2)] for run in (ours, theirs)))


def test_a_pipeline_of_a_negative_index_stays_on_the_cpu(bert):
    assert places(pipeline("text-classification", bert, device=-1).model) == {"cpu"}


@pytest.mark.parametrize("device_map", [NAME, "auto", 0])
def test_device_map_and_generate(llama, device_map):
    ours = AutoModelForCausalLM.from_pretrained(llama, device_map=device_map)
    theirs = AutoModelForCausalLM.from_pretrained(llama, device_map="cpu")
    assert (places(ours), places(theirs)) == ({NAME}, {"cpu"})
    close(*(x.generate(IDS[:2].to(x.device), max_new_tokens=4) for x in (ours, theirs)))


@pytest.mark.parametrize(
    "how",
    [
        {"num_beams": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"cache_implementation": "static", "disable_compile": True},
        {"do_sample": True, "top_k": 5, "top_p": 0.01, "temperature": 0.7},  # leaves one token
    ],
    ids=str,
)
def test_ways_to_generate(llama, how):
    models = [AutoModelForCausalLM.from_pretrained(llama).to(x) for x in (NAME, "cpu")]
    close(*(x.generate(IDS[:2].to(x.device), max_new_tokens=3, **how) for x in models))


def test_layers_that_are_offloaded_run_on_the_device(llama, tmp_path):
    where = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), 0)
    where |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    ours = AutoModelForCausalLM.from_pretrained(llama, device_map=where, offload_folder=tmp_path)
    seen = products(ours)
    close(ours(IDS.to(NAME)).logits, AutoModelForCausalLM.from_pretrained(llama)(IDS).logits)
    assert seen == {(NAME, torch.float32)}
    assert pipeline("text-generation", ours, tokenizer=llama).device.type == NAME


def test_loading_needs_no_block_of_the_models_size(llama):
    sizes = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, given=(), keywords=None):
            result = function(*given, **keywords or {})
            if function is torch.empty and result.device.type == NAME:
                sizes.append(result.nbytes)
            return result

    with Watch():
        model = AutoModelForCausalLM.from_pretrained(llama, device_map=NAME)
    assert max(sizes, default=0) <= max(x.nbytes for x in model.parameters())


def test_train_with_kernels(llama):
    ours = AutoModelForCausalLM.from_pretrained(llama, device_map=NAME, use_kernels=True).train()
    theirs = AutoModelForCausalLM.from_pretrained(llama).train()
    assert (ours.use_kernels, places(ours)) == (True, {NAME})
    close(*(x(IDS.to(x.device), labels=IDS.to(x.device)).loss for x in (ours, theirs)))
    with pytest.raises(ValueError, match="Unsupported device type"):
        kernelize(theirs, mode=Mode.TRAINING, device="another")


def trainer(bert, folder, dropout=0.0, **how):
    model = AutoModelForSequenceClassification.from_pretrained(bert, hidden_dropout_prob=dropout)
    settings = {"max_steps": 4, "learning_rate": 3e-3, "logging_steps": 1, "save_steps": 2}
    settings |= {"per_device_train_batch_size": 4, "disable_tqdm": True}
    arguments = TrainingArguments(folder, **settings | how)
    return Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)


def losses(trainer, **how):
    trainer.train(**how)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        (torch.float32, {"gradient_checkpointing": True}),
        (torch.float16, {"fp16": True}),
        (torch.bfloat16, {"bf16": True}),
    ],
    ids=str,
)
def test_trainer_follows_the_cpu(bert, tmp_path, dtype, how):
    theirs = trainer(bert, tmp_path / "cpu", use_cpu=True)
    expected = [*losses(theirs), theirs.evaluate()["eval_loss"]]
    ours = trainer(bert, tmp_path, **how)
    seen = products(ours.model)
    close([*losses(ours), ours.evaluate()["eval_loss"]], expected, dtype)
    assert (places(ours.model), seen, places(theirs.model)) == ({NAME}, {(NAME, dtype)}, {"cpu"})
    assert ours.args.n_gpu == 1


def test_a_resumed_trainer_repeats_the_whole_run(bert, tmp_path):
    whole = trainer(bert, tmp_path, dropout=0.3, fp16=True)
    expected = losses(whole)
    resumed = trainer(bert, tmp_path / "again", dropout=0.3, fp16=True)
    assert losses(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == expected
    assert places(resumed.model) == {NAME}
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))
