"""Records in fixtures/ what transformers computes for tiny models. Needs PyTorch and transformers.

Each fixture is a model's folder, as `save_pretrained` writes it, with two additions:

    step.json                    a batch, and the model's logits and mean loss on it
    gradients/model.safetensors  the gradient of that loss, under the names of the weights

The weights are exact in float32. The models run in float64, except where transformers itself casts to float32, as in
RMSNorm, the rotary angles and a language model's loss. The results are stored with the precision of float32.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

FIXTURES = Path(__file__).parent / "fixtures"
SAMPLES = 3
TOKENS = 9  # of a sample, which also needs the token after them
VOCABULARY = 23
PAD_TOKEN = 5
IMAGE_MEAN = [0.5, 0.4, 0.3]
IMAGE_STD = [0.2, 0.25, 0.3]


def randomise(model: Any) -> Any:
    """No bias is zero and no gain is one, and the matrices are large enough for attention to be far from uniform."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            is_gain = bool((parameter == 1).all())
            parameter.normal_(mean=1.0 if is_gain else 0.0, std=0.3)
    return model.double().eval()


def save_weights(model: Any, folder: Path) -> None:
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        model.float().save_pretrained(scratch)
        shutil.copyfile(Path(scratch) / "model.safetensors", folder / "model.safetensors")


def record(name: str, model: Any, loss: Any, logits: Any, batch: dict[str, list[int]]) -> None:
    folder = FIXTURES / name
    loss.backward()
    save_weights(model, folder)
    model.config.save_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.grad
    save_weights(model, folder / "gradients")
    step = {
        "made_with": f"transformers {transformers.__version__}, PyTorch {torch.__version__}",
        "samples": SAMPLES,
        "loss": loss.item(),
        "logits": [float(f"{logit:.8g}") for logit in logits.flatten().tolist()],
        **batch,
    }
    (folder / "step.json").write_text(json.dumps(step, separators=(",", ":")) + "\n")


def vit() -> Any:
    config = transformers.ViTConfig(
        image_size=9,
        patch_size=3,
        hidden_size=12,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=19,
        num_labels=7,
        layer_norm_eps=1e-3,
    )
    return transformers.ViTForImageClassification(config)


def dinov2() -> Any:
    config = transformers.Dinov2Config(
        image_size=9,
        patch_size=3,
        hidden_size=12,
        num_hidden_layers=2,
        num_attention_heads=3,
        mlp_ratio=2,
        num_labels=7,
        layer_norm_eps=1e-3,
        use_mask_token=False,
    )
    return transformers.Dinov2ForImageClassification(config)


def record_image_model(name: str, model: Any) -> None:
    model, config = randomise(model), model.config
    pixels = torch.randint(256, (SAMPLES, 3, config.image_size, config.image_size))
    labels = torch.tensor([6, 0, 3])
    mean, std = (torch.tensor(values, dtype=torch.float64).view(3, 1, 1) for values in (IMAGE_MEAN, IMAGE_STD))
    result = model(pixel_values=(pixels.double() / 255 - mean) / std, labels=labels)
    record(name, model, result.loss, result.logits, {"pixels": pixels.flatten().tolist(), "labels": labels.tolist()})
    preprocessor = {"image_mean": IMAGE_MEAN, "image_std": IMAGE_STD, "size": 9, "crop_size": 9}
    (FIXTURES / name / "preprocessor_config.json").write_text(json.dumps(preprocessor) + "\n")


def record_language_model(name: str, model: Any) -> None:
    model = randomise(model)
    tokens = torch.randint(VOCABULARY, (SAMPLES, TOKENS + 1))
    tokens[0, 2] = tokens[1, 0] = PAD_TOKEN
    result = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
    batch = {"tokens": tokens[:, :-1].flatten().tolist(), "labels": tokens[:, 1:].flatten().tolist()}
    record(name, model, result.loss, result.logits[:, :-1], batch)


def gpt2() -> Any:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=13,
        n_embd=12,
        n_layer=2,
        n_head=3,
        n_inner=19,
        layer_norm_epsilon=1e-3,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=PAD_TOKEN,  # which, unlike Llama's, gets its gradient
    )
    return transformers.GPT2LMHeadModel(config)


def llama(**options: Any) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=64,
        hidden_size=12,
        num_hidden_layers=2,
        intermediate_size=19,
        rms_norm_eps=1e-3,
        pad_token_id=PAD_TOKEN,
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    record_image_model("vit", vit())
    record_image_model("dinov2", dinov2())
    record_language_model("gpt2", gpt2())
    # Of a head's four frequencies, this scaling keeps one, blends one and slows two.
    scaling = {
        "rope_type": "llama3",
        "rope_theta": 100.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    record_language_model(
        "llama", llama(num_attention_heads=4, num_key_value_heads=2, head_dim=8, rope_parameters=scaling)
    )
    record_language_model(
        "llama_tied",
        llama(
            num_attention_heads=3, num_key_value_heads=1, tie_word_embeddings=True, attention_bias=True, mlp_bias=True
        ),
    )


if __name__ == "__main__":
    main()
