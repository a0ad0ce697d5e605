"""Fine-tunes a small BERT with the Trainer, which evaluates, saves checkpoints and removes the older ones."""

import os

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoTokenizer,
    BertConfig,
    BertForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

words = ["[PAD]", "[UNK]", "good", "bad", "film", "plot"]
backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
backend.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")
samples = [{**tokenizer(f"{words[2 + index % 2]} film plot"), "labels": index % 2} for index in range(32)]

torch.manual_seed(0)
config = BertConfig(vocab_size=8, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
arguments = TrainingArguments(
    output_dir="runs",
    num_train_epochs=3,
    per_device_train_batch_size=8,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    load_best_model_at_end=True,
    report_to=[],
)
trainer = Trainer(
    BertForSequenceClassification(config),
    arguments,
    train_dataset=samples,
    eval_dataset=samples[:16],
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model("runs/final")
reloaded = AutoTokenizer.from_pretrained("runs/final")
print("ended:", trainer.state.global_step, reloaded("bad plot")["input_ids"], os.path.exists("runs/checkpoint-1"))
