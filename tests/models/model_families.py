"""One small model for each architecture that every target must run."""

from tiny_models import DECODER, ENCODER, SEQ2SEQ, VISION, Tiny

# Shorter than most of the sequences that are compared.
WINDOW = {"sliding_window": 8}
LABELS = {"num_labels": 7}
MODELS = [
    Tiny("LlamaForCausalLM", DECODER),
    Tiny("Qwen2ForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    Tiny("Qwen3ForCausalLM", {**DECODER, "head_dim": 16}),
    Tiny("MistralForCausalLM", DECODER | WINDOW),
    Tiny("Gemma2ForCausalLM", {**DECODER, **WINDOW, "head_dim": 16}),
    Tiny("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}),
    Tiny(
        "ConvNextForImageClassification",
        {"hidden_sizes": [8, 24], "depths": [1, 2], "num_stages": 2, "image_size": 32, **LABELS},
    ),
    Tiny(
        "SwinForImageClassification",
        {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
        | {"image_size": 32, "patch_size": 2, **LABELS},
    ),
    Tiny(
        "MobileNetV2ForImageClassification", {"depth_multiplier": 0.25, "image_size": 64, **LABELS}
    ),
    # Its positions come from a cumulative sum, and start after the padding index.
    Tiny("RobertaForSequenceClassification", ENCODER),
    # Its positions are relative, and gathered by bucket.
    Tiny(
        "DebertaV2Model",
        {**ENCODER, "relative_attention": True, "position_buckets": 16}
        | {"pos_att_type": ["p2c", "c2p"], "position_biased_input": False},
    ),
    # It has no limit on its length, and biases attention by distance.
    Tiny("BloomForCausalLM", {"vocab_size": 101, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    # PyTorch's first export rules out its longest sequence.
    Tiny(
        "MptForCausalLM",
        {"vocab_size": 101, "d_model": 32, "n_heads": 4, "n_layers": 1, "max_seq_len": 67},
    ),
    # It slices its causal mask, which is a table, by the length of the cache.
    Tiny(
        "GPTNeoForCausalLM",
        {"vocab_size": 101, "hidden_size": 32, "num_layers": 1, "num_heads": 4, "window_size": 8}
        | {"attention_types": [[["local"], 1]], "max_position_embeddings": 72},
    ),
    # Three dynamic sizes in one input.
    Tiny("BertForMultipleChoice", ENCODER),
    # Two sequences of different lengths.
    Tiny("BartForConditionalGeneration", {**SEQ2SEQ, "max_position_embeddings": 72}),
    # A spectrogram of fixed size, and a sequence.
    Tiny(
        "WhisperForConditionalGeneration",
        {**SEQ2SEQ, "num_mel_bins": 16, "max_source_positions": 20, "max_target_positions": 72},
    ),
    # Two batches of different sizes, and nested outputs.
    Tiny("CLIPModel", {"text_config": ENCODER, "vision_config": VISION, "projection_dim": 16}),
    # Convolutions over a dynamic length.
    Tiny(
        "Wav2Vec2ForCTC",
        {**ENCODER, "conv_dim": [16] * 3, "conv_kernel": [10, 3, 2], "conv_stride": [5, 2, 2]}
        | {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2},
    ),
]
