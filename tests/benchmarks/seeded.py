"""Checkpoints with the shapes of published models, and seeded weights."""

GEMMA = "gemma-3-1b"
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
    "bos_token_id": 2,
    "eos_token_id": 1,
}


def write_model(folder, **settings):
    """Its `config.json` and its weights in bf16."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        mean, spread = (0, 0.02) if parameter.dim() > 1 else (0.5, 0.1)
        tensors[name] = torch.empty(parameter.shape).normal_(mean, spread, generator=generator).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
