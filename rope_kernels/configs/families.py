"""Every known `model_type`, by family.

To add one, put its name in a row and run tests/configs. One that transformers lacks also needs a config in
tests/configs/engine_types.py, and a test against an engine's code.
"""

from dataclasses import replace

from rope_kernels.configs.family import Family, Norm

_LLAMA = Family()
_ADJACENT = Family(interleaved=True)
_MLA = Family(interleaved=True, latent=True)
_NORMED = Family(norm=Norm.WEIGHT)
_UNSUPPORTED_NORM = Family(norm=Norm.UNSUPPORTED)
_QWEN2_VL = Family(mrope_section=(16, 24, 24))
_QWEN3 = replace(_NORMED, explicit_heads=True)
_QWEN3_NEXT = Family(explicit_heads=True, gated_q=True, rotary_fraction=0.25, norm=Norm.ONE_PLUS_WEIGHT)
_QWEN3_5 = replace(_QWEN3_NEXT, mrope_section=(11, 11, 10), mrope_interleaved=True)
_QWEN3_VL = replace(_NORMED, mrope_section=(24, 20, 20), mrope_interleaved=True)
_GEMMA3 = Family(explicit_heads=True, layer_scheme="gemma3", norm=Norm.ONE_PLUS_WEIGHT)
_GEMMA4 = replace(_QWEN3, wide_global_heads=True, has_default_rope_dict=True, v_norm=True)
_DEEPSEEK_V4 = replace(_QWEN3, interleaved=True, layer_scheme="deepseek_v4")
_NORMED_LOCAL = replace(_NORMED, nope_global_layers=True)
_MUSE = Family(nope_global_layers=True, layer_theta_is_flag=True, norm=Norm.WEIGHTLESS)

# A name also stands for itself with the suffix "_text".
_GROUPS = {
    # No RoPE, or only with a switch.
    "inkling2 jamba nemotron_h zamba": Family(has_rope=False),
    "glm5_next kimi_k3 kimi_linear": replace(_MLA, has_rope=False),
    "esm": Family(rope_switch=("position_embedding_type", "rotary")),
    "granitemoehybrid": Family(rope_switch=("position_embedding_type", "rope")),
    "zamba2": Family(rope_switch=("use_mem_rope", True)),
    # NeoX pairs, no norm.
    """arcee aria bitnet csm csm_depth_decoder_model dbrx deepseek_ocr2 deepseek_ocr2_encoder dia_decoder
    dia_encoder diffllama emu3_text_model eurobert evolla EvollaModel exaone falcon falcon_h1
    gpt_neox_japanese gradium_phonon_tts granite granite4_vision granite_docling granite_swa granitemoe
    granitemoe_swa granitemoeshared hrm hyperclovax internlm3 iquestcoder jais2 jetmoe kyutai_speech_to_text
    lasr_encoder llama mimi mimi_decoder mimi_encoder minicpm5_moe minimax ministral mistral mixtral
    mllama_text_model moshi nemotron3_diarization_audio nomic_bert olmo phimoe pocket_tts
    pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder pocket_tts_audio_tokenizer_encoder qwen2
    qwen2_moe seed_oss smollm3 solar_open starcoder2 t5_gemma_module unlimited_ocr vaultgemma
    voxtral_realtime voxtral_realtime_encoder""": _LLAMA,
    "cwm higgs_audio_v2 ministral3 ultrabert": Family(has_default_rope_dict=True),
    "gemma gemma2": Family(explicit_heads=True),
    "gpt_oss": Family(explicit_heads=True, has_default_rope_dict=True),
    "gte jina_embeddings_v3": Family(ignored_keys=("position_embedding_type",)),
    "modernbert modernbert-decoder": Family(layer_scheme="modernbert", ignored_keys=("position_embedding_type",)),
    "phi3 phi4_multimodal": Family(yarn_means_longrope=True),
    # NeoX pairs in a part of the head.
    "gpt_neox stablelm_epoch": Family(rotary_fraction=0.25),
    "bamba dots3_note_audio_encoder glmasr_encoder nemotron recurrent_gemma": Family(rotary_fraction=0.5),
    "mimo_v2_flash": Family(rotary_fraction=0.334, sliding_kv_factor=2, has_default_rope_dict=True),
    "persimmon phi": Family(rotary_fraction=0.5, norm=Norm.UNSUPPORTED, norm_switch="qk_layernorm"),
    "stablelm": Family(rotary_fraction=0.25, norm=Norm.UNSUPPORTED, norm_switch="qk_layernorm"),
    "glm4_moe": replace(_NORMED, rotary_fraction=0.5, norm_switch="use_qk_norm"),
    "minimax_m3 minimax_m3_vl": Family(explicit_heads=True, rotary_fraction=0.5, norm=Norm.ONE_PLUS_WEIGHT),
    "qwen3_next": _QWEN3_NEXT,
    # NeoX pairs after a norm of each head.
    "hy_v3 qwen3": _QWEN3,
    "doge dots1 lfm2 lfm2_moe molmo2 molmo3 qwen3_moe qwen3_omni_moe_talker_code_predictor": _NORMED,
    "apertus apertus1p5 laguna lfm3 mellum": replace(_NORMED, has_default_rope_dict=True),
    "liquid_codec_decoder liquid_codec_encoder": replace(_NORMED, has_default_rope_dict=True),
    "param2moe sarvam_moe": replace(_NORMED, norm_switch="use_qk_norm"),
    "step3p5": Family(layer_scheme="olmo3", norm=Norm.ONE_PLUS_WEIGHT),
    "gemma3 t5gemma2_decoder t5gemma2_text": _GEMMA3,
    "gemma3n": replace(_GEMMA3, norm=Norm.WEIGHT, v_norm=True),
    "gemma4 gemma4_unified": _GEMMA4,
    "diffusion_gemma embedding_gemma2": replace(_GEMMA4, global_kv_switch=None),
    "nanochat": Family(inverse=True, norm=Norm.WEIGHTLESS, norm_after_rotation=True),
    # NeoX pairs after a norm that the fused op lacks.
    """chameleon cohere_asr_v2_decoder cohere_asr_v2_encoder esmc flex_olmo hunyuan_v1_dense hunyuan_v1_moe
    olmo2 olmo_hybrid olmoe timesfm2_5""": _UNSUPPORTED_NORM,
    "minimax_m2": replace(_UNSUPPORTED_NORM, explicit_heads=True),
    "dory nemotron3_5_transcribe_asr_audio": replace(_UNSUPPORTED_NORM, has_default_rope_dict=True),
    "olmo3": replace(_UNSUPPORTED_NORM, layer_scheme="olmo3"),
    # Global layers without RoPE.
    "afmoe": replace(_NORMED_LOCAL, explicit_heads=True),
    "flint kolibri1_1 lara_mini": _NORMED_LOCAL,
    "beam": replace(_NORMED_LOCAL, has_default_rope_dict=True),
    "exaone4 exaone_moe kolibri1": replace(_NORMED_LOCAL, window_key="sliding_window"),
    "muse_glimmer": _MUSE,
    "muse_spark": replace(_MUSE, has_default_rope_dict=True),
    "ergo": replace(_NORMED_LOCAL, interleaved=True),
    "cohere2": replace(_ADJACENT, nope_global_layers=True),
    "cohere2_moe": replace(_ADJACENT, explicit_heads=True, nope_global_layers=True, dense_layers_rotate=True),
    "llama4": replace(
        _ADJACENT,
        nope_global_layers=True,
        window_key="attention_chunk_size",
        explicit_heads=True,
        norm=Norm.WEIGHTLESS,
        norm_switch="use_qk_norm",
        norm_needs_rope=True,
        norm_after_rotation=True,
    ),
    # Adjacent pairs.
    "blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher ernie4_5_moe": _ADJACENT,
    "ernie4_5 helium": replace(_ADJACENT, explicit_heads=True),
    "codegen gptj": replace(_ADJACENT, theta=10000.0),
    "glm glm4": replace(_ADJACENT, explicit_heads=True, rotary_fraction=0.5),
    "moonshine": replace(_ADJACENT, rotary_fraction=0.9),
    "moonshine_streaming openai_privacy_filter": replace(_ADJACENT, has_default_rope_dict=True),
    "cohere": replace(_ADJACENT, norm=Norm.UNSUPPORTED, norm_switch="use_qk_norm"),
    "pe_audio_encoder": replace(_ADJACENT, has_default_rope_dict=True, norm=Norm.WEIGHT),
    # MLA.
    "deepseek_v2": replace(_MLA, optional_mla=True),
    "deepseek_v3 kimi_k2": replace(_MLA, optional_mla=True, reads_rope_interleave=True),
    "axk1 glm4_moe_lite kimi_k25 sarvam_mla youtu": replace(_MLA, reads_rope_interleave=True),
    "mistral4": replace(_MLA, reads_rope_interleave=True, has_default_rope_dict=True),
    "axk2 deepseek_v32 glm_moe_dsa hy_v4": _MLA,
    "bailing_hybrid": replace(_MLA, unsupported_mrope_if_stated=True),
    "bailing_moe_v3_vl": replace(_MLA, unsupported_mrope=True),
    "longcat_flash": replace(_MLA, latent_scale_switch="mla_scale_kv_lora"),
    "dots3_note": replace(_MLA, has_default_rope_dict=True, norm=Norm.UNSUPPORTED),
    "hy_v4_vl": replace(_MLA, mrope_section=(12, 10, 10), mrope_interleaved=True),
    "mistral_large4": replace(_MLA, learned_frequencies=True),
    "minicpm3": Family(latent=True),
    # V4 weights only its KV head, so Q takes a weight of ones.
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_v41": replace(_DEEPSEEK_V4, norm=Norm.K_ONLY),
    # MRoPE.
    "paddleocr_vl qwen2_vl": _QWEN2_VL,
    "qwen2_5_omni qwen2_5_omni_talker qwen2_5_vl": replace(_QWEN2_VL, mrope_counts_seconds=True),
    "glm4v glm_ocr": replace(_ADJACENT, mrope_section=(8, 12, 12)),
    "glm4v_moe": Family(rotary_fraction=0.5, mrope_section=(8, 12, 12)),
    "glm_image": Family(mrope_section=(8, 12, 12)),
    "qwen3_vl": replace(_QWEN3_VL, explicit_heads=True),
    "isaac": replace(_QWEN3, mrope_shares=(0.5, 0.25, 0.25)),
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_omni_moe qwen3_omni_moe_talker": replace(_QWEN3_VL, mrope_counts_seconds=True),
    "cohere_compass": replace(_QWEN3_VL, norm=Norm.NONE),
    "cosmos3_edge": replace(_QWEN3_VL, has_default_rope_dict=True, norm=Norm.NONE),
    "qwen3_5 qwen3_5_moe": _QWEN3_5,
    "qwen4 qwen4_exp qwen4_moe": replace(_QWEN3_5, rotary_fraction=None),
    "ernie4_5_vl_moe": replace(_ADJACENT, unsupported_mrope=True),
    "hunyuan_vl": replace(_UNSUPPORTED_NORM, unsupported_mrope=True),
    "neomme": Family(image_rope_2d=True, has_default_rope_dict=True, norm=Norm.WEIGHTLESS),
}

FAMILIES = {model_type: family for group, family in _GROUPS.items() for model_type in group.split()}
UNKNOWN = Family(reads_rope_interleave=True, mrope_counts_seconds=True)


def find_family(model_type: str | None) -> Family | None:
    return FAMILIES.get(model_type or "") or FAMILIES.get((model_type or "").removesuffix("_text"))
