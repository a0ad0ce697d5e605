"""Small training runs through the usual libraries. Nothing is downloaded."""

import tempfile

import torch
import torch.nn.functional as F
from checks import main
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TINY = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}


def assert_trains(model, loss):
    loss.backward()
    assert loss.isfinite() and loss.is_cuda
    assert any(parameter.grad is not None and parameter.grad.is_cuda for parameter in model.parameters())


def check_transformers_trainer():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(transformers.BertConfig(**TINY)).save_pretrained(folder)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        rows = [{"input_ids": torch.randint(128, (16,)), "labels": row % 2} for row in range(24)]
        options = transformers.TrainingArguments(
            folder, per_device_train_batch_size=4, num_train_epochs=1, fp16=True, report_to=[], save_steps=2
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        torch.cuda.reset_peak_memory_stats(1)
        assert trainer.train().global_step == 3
        assert trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2").global_step == 3
        assert trainer.predict(rows).predictions.shape == (24, 2)
    assert torch.cuda.max_memory_allocated(1) > torch.cuda.memory_allocated(1)


def check_transformers_generate():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(**{**TINY, "vocab_size": 32000, "hidden_size": 256})
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda:1", dtype=torch.bfloat16)
    prompt = torch.randint(3, 128, (4, 8), device=model.device)
    for options in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}):
        assert model.generate(prompt, max_new_tokens=12, **options).shape == (4, 20)


def check_transformers_experts():
    import transformers

    config = transformers.MixtralConfig(**TINY, num_key_value_heads=2, output_router_logits=True)
    model = transformers.MixtralForCausalLM(config).to("cuda", torch.bfloat16)
    model.gradient_checkpointing_enable()
    words = torch.randint(128, (4, 32), device="cuda")
    assert_trains(model, model(words, labels=words).loss)


def detector(name):
    from torchvision import models

    model = models.get_model(name, weights_backbone=None, num_classes=3, min_size=96, max_size=96).cuda()
    images = [torch.rand(3, 96, 96, device="cuda")]
    target = {"boxes": [[8.0, 8, 60, 70]], "labels": [1], "masks": torch.ones(1, 96, 96, dtype=torch.uint8)}
    with torch.autocast("cuda"):
        losses = model(images, [{key: torch.as_tensor(value).cuda() for key, value in target.items()}])
    assert_trains(model, sum(losses.values()))
    with torch.no_grad():
        return model.eval()(images)[0]


def check_torchvision_mask_rcnn():
    found = detector("maskrcnn_resnet50_fpn")
    assert 0 < len(found["boxes"]) == len(found["masks"]) <= 100


def check_torchvision_retinanet():
    assert detector("retinanet_resnet50_fpn")["boxes"].shape[1] == 4


def check_torchvision_deeplab():
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

    model = nn.DataParallel(deeplabv3_mobilenet_v3_large(weights_backbone=None).cuda())
    labels = torch.randint(21, (4, 64, 64), device="cuda")
    assert_trains(model, F.cross_entropy(model(torch.rand(4, 3, 64, 64))["out"], labels))


def check_torchvision_ops():
    from torchvision import ops

    x = torch.rand(1, 4, 8, 8, requires_grad=True)
    boxes = torch.tensor([[0, 0.0, 0, 4, 4], [0, 0, 0, 4, 5], [0, 5, 5, 7, 7]])
    for op in (ops.roi_align, ops.roi_pool, ops.ps_roi_align):
        found = op(x.cuda(), boxes.cuda(), 2)
        found.sum().backward()
        assert torch.allclose(found.cpu(), op(x, boxes, 2))
    assert ops.nms(boxes[:, 1:].cuda(), torch.tensor([0.5, 0.9, 0.1], device="cuda"), 0.5).tolist() == [1, 2]
    layer = ops.DeformConv2d(4, 2, 3).cuda()
    assert_trains(layer, layer(x.cuda(), torch.zeros(1, 18, 6, 6, device="cuda")).sum())


def check_timm():
    import timm.data
    import timm.utils

    model = timm.create_model("test_vit", num_classes=5, drop_path_rate=0.1).cuda()
    average, mixup = timm.utils.ModelEmaV3(model), timm.data.Mixup(cutmix_alpha=1.0, num_classes=5)
    images, labels = mixup(torch.rand(4, 3, 160, 160, device="cuda"), torch.arange(4, device="cuda"))
    assert_trains(model, F.cross_entropy(nn.DataParallel(model)(images), labels))
    average.update(model)


def regression_data():
    return DataLoader(TensorDataset(torch.randn(12, 8), torch.randn(12, 1)), 4)


def check_accelerate():
    from accelerate import Accelerator, state

    state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(mixed_precision="fp16"), nn.Linear(8, 1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), regression_data())
    for inputs, targets in loader:
        accelerator.backward(F.mse_loss(model(inputs), targets))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert inputs.is_cuda and optimizer.state[model.weight]["exp_avg"].is_cuda


def check_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 1)

        def training_step(self, batch):
            assert batch[0].device == self.device == torch.device("cuda:1")
            loss = F.mse_loss(self.layer(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        devices=[1], precision="16-mixed", max_epochs=1, logger=False, enable_checkpointing=False
    )
    with torch.cuda.device(0):
        trainer.fit(Regression(), regression_data())
    assert trainer.global_step == 3 and trainer.callback_metrics["loss"] > 0


if __name__ == "__main__":
    main(globals())
