"""The keys of each maker's config that are known not to change how stored weights are read.

They say which layers were quantized, how codes were searched for, which kernels the maker would
run, or what happens to activations and to the KV cache.
"""


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


ANY_METHOD = _keys("""
    dequantize ignore ignored_layers kv_cache_scheme modules_to_convert modules_to_not_convert
""")

FP8 = _keys("""
    act_per_tensor activation_scheme is_checkpoint_fp8_serialized weight_per_tensor
""")

# It writes GPTQ, AWQ and FP8.
GPTQMODEL = _keys("""
    act_group_aware activation damp_auto_increment damp_percent lm_head meta mse true_sequential
""")

# AutoGPTQ's, and those of transformers, whose config for AWQ has them all too.
GPTQ = _keys("""
    batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama exllama_config
    max_input_length model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize pad_token_id tokenizer
    use_cuda_fp16 use_exllama
""")

# AWQ's kernels always read qzeros, whatever the last two say.
AWQ = _keys("do_fuse fuse_max_seq_len modules_to_fuse sym zero_point")

# What it adds when it writes GPTQ or AWQ.
AUTO_ROUND = _keys("""
    act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    iters low_gpu_mem_usage lr minmax_lr nsamples provider quant_block_list scale_dtype seqlen
    static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity
    to_quant_block_names
""")

COMPRESSED = _keys("""
    global_compression_ratio moe_sparsity_config quantization_status run_compressed
    use_optimized_inference version
""")
COMPRESSED_GROUP = _keys("input_activations output_activations targets")
COMPRESSED_WEIGHTS = _keys("dynamic observer observer_kwargs zp_dtype")

MODELOPT = _keys("""
    exclude_modules kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers
    kv_cache_schema_version producer
""")
