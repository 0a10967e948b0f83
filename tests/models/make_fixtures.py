"""Records in fixtures/ what transformers computes for tiny models. Needs PyTorch, transformers and PEFT.

Each fixture is a model's folder, as `save_pretrained` writes it, with two additions:

    step.json                    a batch, and the model's logits and mean loss on it
    gradients/model.safetensors  the gradient of that loss, under the names of the weights
Some have a LoRA adapter in adapter/, as PEFT saves it, with its own gradients/ and with its loss in step.json.

The weights are exact in float32. The models run in float64, except where transformers itself casts to float32, as in
RMSNorm, the rotary angles and a language model's loss. The results are stored with the precision of float32.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_file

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


def save_weights(model: Any, folder: Path, fuses_experts: bool = False) -> None:
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        model.float().save_pretrained(scratch, save_original_format=not fuses_experts)
        shutil.copyfile(Path(scratch) / "model.safetensors", folder / "model.safetensors")


def record(name: str, model: Any, loss: Any, logits: Any, batch: dict[str, list[int]]) -> None:
    folder = FIXTURES / name
    loss.backward()
    save_weights(model, folder, fuses_experts=name == "mixtral")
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


def record_adapter(name: str, kind: Any, **options: Any) -> None:
    folder = FIXTURES / name
    step = json.loads((folder / "step.json").read_text())
    labels = torch.tensor(step["labels"])
    if "pixels" in step:
        mean, std = (torch.tensor(values, dtype=torch.float64).view(3, 1, 1) for values in (IMAGE_MEAN, IMAGE_STD))
        inputs = (torch.tensor(step["pixels"]).view(SAMPLES, 3, 9, 9).double() / 255 - mean) / std
    else:
        inputs = torch.tensor(step["tokens"]).view(SAMPLES, -1)
    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **options)
    model = peft.get_peft_model(kind.from_pretrained(folder), config).eval()
    model.peft_config["default"].base_model_name_or_path = name
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    step["loss"] = torch.nn.functional.cross_entropy(model.double()(inputs).logits.flatten(0, -2), labels)
    step["loss"].backward()
    for parameter in model.parameters():
        parameter.data = (parameter.grad if parameter.requires_grad else parameter.data).float()
    (folder / "adapter/gradients").mkdir()
    gradients = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file(gradients, folder / "adapter/gradients/adapter_model.safetensors")
    (folder / "adapter/step.json").write_text(json.dumps({"loss": step["loss"].item()}) + "\n")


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


def variant(kind: str, **options: Any) -> Any:
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "intermediate_size": 7, "head_dim": 8, "rms_norm_eps": 1e-3}
    sizes |= {"vocab_size": VOCABULARY, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=64, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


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
    yarn = {"rope_type": "yarn", "rope_theta": 10.0, "factor": 4.0, "original_max_position_embeddings": 16}
    window = {"use_sliding_window": True, "sliding_window": 4}
    experts = {"num_experts": 4, "moe_intermediate_size": 5, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
    record_language_model("qwen2", variant("qwen2", rope_parameters=yarn, max_window_layers=1, **window))
    record_language_model("qwen3", variant("qwen3", rope_parameters={"rope_type": "linear", "factor": 3.0}))
    record_language_model("mistral", variant("mistral", sliding_window=3))
    record_language_model("mixtral", variant("mixtral", num_local_experts=3))
    record_language_model("qwen3_moe", variant("qwen3_moe", attention_bias=True, **experts, **window))
    language, images = transformers.AutoModelForCausalLM, transformers.AutoModelForImageClassification
    record_adapter("gpt2", language, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, use_rslora=True)
    record_adapter("llama", language, target_modules=["q_proj", "v_proj", "up_proj"], modules_to_save=["lm_head"])
    record_adapter("vit", images, target_modules=["q_proj", "k_proj", "fc1"], modules_to_save=["classifier"])


if __name__ == "__main__":
    main()
