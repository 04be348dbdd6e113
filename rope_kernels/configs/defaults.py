"""transformers' defaults for keys that a file may omit, where they do not follow from the other keys."""

# Key, then value, then the model types as families.py names them.
_DEFAULTS = {
    "head_dim": {
        64: """liquid_codec_decoder liquid_codec_encoder muse_spark neomme openai_privacy_filter param2moe
        sarvam_moe voxtral_realtime_encoder""",
        80: "timesfm2_5",
        128: """beam cohere_asr_v2_decoder cosmos3_edge cwm dia_decoder dia_encoder flint higgs_audio_v2 hrm
        internlm3 iquestcoder kolibri1 kolibri1_1 laguna lara_mini lfm3 mellum minicpm5_moe ministral3
        molmo2 molmo3 muse_glimmer paddleocr_vl pe_audio_encoder qwen2_5_omni_talker
        qwen3_omni_moe_talker_code_predictor seed_oss solar_open step3p5""",
        192: "mimo_v2_flash",
        256: "dory t5_gemma_module vaultgemma",
    },
    "num_key_value_heads": {
        2: """csm_depth_decoder_model glm4v glm_image internlm3 liquid_codec_decoder liquid_codec_encoder
        minicpm5_moe muse_glimmer openai_privacy_filter paddleocr_vl qwen3_omni_moe_talker starcoder2""",
        4: """cohere_asr_v2_decoder dia_decoder dory ernie4_5_moe ernie4_5_vl_moe flint granite_docling
        granite_swa kolibri1 kolibri1_1 lara_mini lfm3 mellum mimo_v2_flash neomme qwen2_5_omni
        qwen2_5_omni_talker qwen3_moe qwen3_omni_moe sarvam_moe smollm3 t5_gemma_module vaultgemma""",
        5: "bitnet",
        8: """EvollaModel bamba beam cosmos3_edge csm cwm emu3_text_model ergo evolla exaone falcon_h1 glm4_moe
        glm4v_moe glm_ocr higgs_audio_v2 iquestcoder laguna lfm2 lfm2_moe mimi mimi_decoder mimi_encoder
        minimax ministral ministral3 mistral mixtral mllama_text_model molmo2 molmo3 param2moe
        phi4_multimodal phimoe pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder
        pocket_tts_audio_tokenizer_encoder qwen2_5_vl qwen2_vl qwen3_omni_moe_talker_code_predictor seed_oss
        solar_open step3p5 voxtral_realtime""",
        10: "unlimited_ocr",
        16: "dia_encoder jetmoe muse_spark qwen2_moe qwen3_vl_moe timesfm2_5",
        32: "chameleon deepseek_ocr2_encoder dots1 exaone4 exaone_moe qwen2 stablelm",
    },
    "rotary_dim": {64: "codegen gptj"},
    "swa_kv_lora_rank": {1024: "dots3_note"},
    "swa_num_attention_heads": {64: "dots3_note"},
    "swa_qk_nope_head_dim": {192: "dots3_note"},
}

_VALUES = {(name, key): value for key, rows in _DEFAULTS.items() for value, row in rows.items() for name in row.split()}


def default_value(model_type: str | None, key: str) -> int | None:
    name = model_type or ""
    return _VALUES.get((name, key)) or _VALUES.get((name.removesuffix("_text"), key))
