"""Each library as its own quick start uses it, with no word of outboard. It saves what each gives.

With "cuda", each finds the GPU in its own way. With "cpu", each is told to stay there.
"""

import functools
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

DEVICE = sys.argv[1]
ON_CPU = DEVICE == "cpu"
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)


def tokens(*shape):
    return torch.randint(3, 32, shape)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.3, pad_token_id=0))


def descend(model, loss):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    loss().backward()
    optimizer.step()
    return loss()


@program
def transformers_generate():
    from transformers import AutoModelForCausalLM

    llama().save_pretrained("llama")
    model = AutoModelForCausalLM.from_pretrained("llama", device_map="cpu" if ON_CPU else "auto")
    ids = tokens(2, 5).to(model.device)
    generate = functools.partial(model.generate, ids, max_new_tokens=6, min_new_tokens=6)
    return [generate(), generate(num_beams=3)]


@program
def transformers_trainer():
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in tokens(8, 9)]
    arguments = TrainingArguments(
        "run",
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        gradient_checkpointing=True,
        report_to=[],
        use_cpu=ON_CPU,
    )
    trainer = Trainer(llama(), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.train(resume_from_checkpoint="run/checkpoint-2")
    return [trainer.model.lm_head.weight * 0 + trainer.evaluate()["eval_loss"]]


@program
def peft_lora():
    from peft import LoraConfig, PeftModel, get_peft_model

    base, ids = llama(), tokens(4, 9).to(DEVICE)
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).to(DEVICE)
    loss = descend(model, lambda: model(ids, labels=ids).loss)
    model.save_pretrained("adapter")
    loaded = PeftModel.from_pretrained(llama().to(DEVICE), "adapter")
    return [loss, loaded.merge_and_unload()(ids).logits]


@program
def accelerate_loop():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)  # Trainer has left its own.
    accelerator, model = Accelerator(cpu=ON_CPU, mixed_precision="bf16"), nn.Linear(8, 4)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(torch.randn(16, 8), 4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
    accelerator.save_state("state")
    accelerator.load_state("state")
    return [model.weight.bfloat16()]


@program
def lightning_trainer():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.losses = nn.Linear(8, 4), []

        def training_step(self, batch):
            self.losses.append(self.layer(batch).square().mean())
            self.log("loss", self.losses[-1])
            return self.losses[-1]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)

    task = Task()
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu" if ON_CPU else "auto")
    trainer.fit(task, DataLoader(torch.randn(8, 8), 4))
    loaded = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return [*task.losses, loaded.layer.weight]


@program
def diffusers_pipeline():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = DDIMPipeline(unet, DDIMScheduler(num_train_timesteps=20)).to(DEVICE)
    draw = functools.partial(pipeline, num_inference_steps=3, output_type="np")
    first, second = (
        draw(generator=torch.Generator(DEVICE).manual_seed(0)).images for _ in range(2)
    )
    assert (first == second).all()
    return [torch.tensor(draw(generator=torch.manual_seed(0)).images, device=pipeline.device)]


@program
def timm_model():
    import timm

    model = timm.create_model("test_vit", img_size=32, num_classes=4).to(DEVICE)
    x, y = torch.randn(4, 3, 32, 32).to(DEVICE), torch.arange(4).to(DEVICE)
    return [descend(model, lambda: F.cross_entropy(model(x), y)), model.eval()(x)]


@program
def torchvision_model_and_operations():
    from torchvision import models, ops
    from torchvision.transforms import v2

    model = models.resnet18(num_classes=4).to(DEVICE).eval()
    images = torch.randint(256, (2, 3, 40, 40), dtype=torch.uint8).to(DEVICE)
    x = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Resize(32)])(images).requires_grad_()
    corners = torch.rand(12, 2) * 16
    boxes, scores = torch.cat([corners, corners + 9], 1).to(DEVICE), torch.rand(12).to(DEVICE)
    kept = [ops.nms(boxes * scale + (1 - scale) * boxes[0], scores, 0.3) for scale in (1, 0.1, 0)]
    pooled = ops.roi_align(x, [boxes, boxes], 3)
    pooled.square().sum().backward()
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        narrow = ops.roi_align(x.bfloat16(), [boxes, boxes], 3)
    return [model(x), *kept, pooled, x.grad, narrow]


@program
def torchaudio_filters():
    import torchaudio

    wave = torch.randn(2, 800).to(DEVICE)
    filtered = torchaudio.functional.lowpass_biquad(wave, 8000, 1000)
    emissions, targets = torch.randn(1, 9, 5).log_softmax(2), torch.tensor([[1, 2, 3]])
    aligned = torchaudio.functional.forced_align(emissions.to(DEVICE), targets.to(DEVICE))
    return [filtered, *aligned, torchaudio.transforms.Spectrogram(64).to(DEVICE)(wave)]


@program
def safetensors_files():
    from safetensors.torch import load_file, save_file

    save_file({"x": torch.randn(3, 4).to(DEVICE, torch.bfloat16)}, "x.safetensors")
    return [load_file("x.safetensors", device=DEVICE)["x"]]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<end>", "<unknown>", *map(str, range(29))]
    plain = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", eos_token="<end>")


def with_trl(kind, *columns):
    import trl
    from datasets import Dataset

    llama().save_pretrained(kind)
    texts = {
        c: [" ".join(map(str, row)) + " " for row in (tokens(4, 4) - 3).tolist()] for c in columns
    }
    how = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "optim": "sgd"}
    config = getattr(trl, f"{kind}Config")(kind, **how, report_to=[], bf16=False, use_cpu=ON_CPU)
    trainer = getattr(trl, f"{kind}Trainer")(
        kind, args=config, train_dataset=Dataset.from_dict(texts), processing_class=tokenizer()
    )
    loss = trainer.train().training_loss
    return [torch.tensor(loss, device=DEVICE), *trainer.model.parameters()]


@program
def trl_sft():
    return with_trl("SFT", "text")


@program
def trl_dpo():
    return with_trl("DPO", "prompt", "chosen", "rejected")


@program
def whisper_word_timing():
    from whisper import model, timing, tokenizer

    sizes = model.ModelDimensions(80, 40, 16, 2, 1, 51865, 32, 16, 2, 2)
    whisper, mel = model.Whisper(sizes), torch.randn(80, 80)
    nn.init.normal_(whisper.decoder.positional_embedding)
    words = tokenizer.get_tokenizer(True, language="en", task="transcribe")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Failed to launch Triton")
        text = words.encode(" one two three four")
        found = timing.find_alignment(whisper.to(DEVICE), words, text, mel.to(DEVICE), 80)
    return [torch.tensor([[word.start, word.end] for word in found], device=DEVICE)]


@program
def transformers_flex_attention():
    model, ids = llama().to(DEVICE), tokens(2, 9).to(DEVICE)
    if not ON_CPU:  # It has no backward there.
        model.set_attn_implementation("flex_attention")
    return [descend(model, lambda: model(ids, labels=ids).loss), *model.parameters()]


@program
def torchvision_deterministic_roi_align():
    from torchvision.ops import roi_align

    x = torch.randn(1, 2, 8, 8).to(DEVICE).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        pooled = roi_align(x, [torch.tensor([[1.0, 1, 6, 5]], device=DEVICE)], 2, sampling_ratio=2)
        return [pooled, *torch.autograd.grad(pooled.square().sum(), x)]
    finally:
        torch.use_deterministic_algorithms(False)


results = {}
for function in [each for each in PROGRAMS if each.__name__ in sys.argv[2:]] or PROGRAMS:
    torch.manual_seed(0)
    try:
        tensors = function()
        assert {tensor.device.type for tensor in tensors} == {DEVICE}
        results[function.__name__] = [tensor.detach().cpu() for tensor in tensors]
    except Exception:
        results[function.__name__] = traceback.format_exc()
torch.save(results, "results.pt")
