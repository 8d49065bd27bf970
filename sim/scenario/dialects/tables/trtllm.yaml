# The options of `trtllm-serve` and the keys of its YAML file. ../table.py says what each heading means.

modelled:
  value: [
    config, dtype, kv_cache_config, kv_cache_config.dtype, kv_cache_config.enable_block_reuse,
    kv_cache_config.free_gpu_memory_fraction, kv_cache_config.max_tokens, kv_cache_config.tokens_per_block,
    max_batch_size, max_num_tokens, max_seq_len, model, moe_expert_parallel_size, moe_tensor_parallel_size,
    pipeline_parallel_size, scheduler_config, set, speculative_config, speculative_config.decoding_type,
    speculative_config.max_draft_len, speculative_config.max_matching_ngram_size,
    speculative_config.num_nextn_predict_layers, speculative_config.speculative_model,
    speculative_config.speculative_model_dir, tensor_parallel_size, kv_cache_config.host_cache_size]
  switch: [disable_overlap_scheduler, enable_attention_dp, enable_chunked_prefill]

irrelevant:
  value: [
    chat_template, checkpoint_format, checkpoint_loader, custom_tokenizer, disagg_cluster_uri, grpc_protocol, host,
    iter_stats_max_iterations, kv_cache_config.event_buffer_max_size, load_format, log_level, max_stats_len,
    metadata_server_config_file, otlp_traces_endpoint, perf_metrics_max_requests, perf_metrics_output_dir, port,
    postprocess_tokenizer_dir, reasoning_parser, report_addr, request_stats_max_iterations, revision,
    served_model_name, tokenizer, tokenizer_mode, tokenizer_revision, tool_parser]
  switch: [
    allow_request_chat_template, enable_energy_metrics, enable_iter_perf_stats, enable_iter_req_stats, enable_tqdm,
    fail_fast_on_attention_window_too_large, openengine_enable_load_metrics, print_iter_log, return_perf_metrics,
    skip_tokenizer_init, telemetry, trust_remote_code]
  variable: [TLLM_ALLOW_LONG_MAX_MODEL_LEN, TLLM_LOG_LEVEL, TRTLLM_NO_USAGE_STATS, TRTLLM_RESPONSES_API_DISABLE_STORE]

not_modelled:
  value: [
    agent_percentage, agent_types, allreduce_strategy, attention_dp_config, attn_backend, backend,
    batch_wait_max_tokens_ratio, batch_wait_timeout_iters, batch_wait_timeout_ms, batched_logits_processor,
    build_config, cache_transceiver_config, cp_config, cuda_graph_batch_sizes, cuda_graph_config,
    cuda_graph_config.batch_sizes, cuda_graph_config.enable_padding, cuda_graph_config.max_batch_size,
    cuda_graph_max_batch_size, custom_module_dirs, decoding_config, env_overrides, garbage_collection_gen0_threshold,
    generation_config, gpus_per_node, guided_decoding_backend, kv_cache_config.attention_dp_events_gather_period_ms,
    kv_cache_config.copy_on_partial_reuse, kv_cache_config.cross_kv_cache_fraction,
    kv_cache_config.enable_partial_reuse, kv_cache_config.mamba_ssm_cache_dtype,
    kv_cache_config.max_attention_window, kv_cache_config.max_gpu_total_bytes, kv_cache_config.onboard_blocks,
    kv_cache_config.secondary_offload_min_priority, kv_cache_config.sink_token_length,
    kv_cache_config.use_kv_cache_manager_v2, kv_cache_config.use_uvm, kv_connector_config,
    layer_wise_benchmarks_config, lora_config, max_beam_width, max_input_len, media_io_kwargs, middleware,
    model_kwargs, moe_backend, moe_config, num_input_processor_workers, num_media_load_workers,
    num_postprocess_workers, num_serve_frontends, nvfp4_gemm_config, orchestrator_type, peft_cache_config,
    post_processor_hook, pp_partition, pytorch_backend_config, quant_config, ray_placement_config,
    ray_worker_extension_cls, ray_worker_nsight_options, sampler_type, scheduler_config.capacity_scheduler_policy,
    scheduler_config.context_chunking_policy, scheduler_config.dynamic_batch_config, server_role, sleep_config,
    sparse_attention_config, speculative_config.draft_len_schedule, speculative_config.dynamic_tree_max_topk,
    speculative_config.eagle3_layers_to_capture, speculative_config.eagle3_one_model,
    speculative_config.eagle_choices, speculative_config.is_keep_all, speculative_config.is_public_pool,
    speculative_config.is_use_oldest, speculative_config.max_concurrency, speculative_config.mtp_eagle_one_model,
    speculative_config.relaxed_delta, speculative_config.relaxed_topk, speculative_config.use_dynamic_tree,
    speculative_config.use_mtp_vanilla, speculative_config.use_relaxed_acceptance_for_thinking, stream_interval,
    torch_compile_config, video_pruning_rate]
  switch: [
    cuda_graph_padding_enabled, disable_flashinfer_sampling, enable_autotuner, enable_layerwise_nvtx_marker,
    enable_lm_head_tp_in_adp, enable_locality_domains, enable_lora, enable_min_latency, enable_sleep_mode,
    force_dynamic_quantization, gather_generation_logits, grpc, sampler_force_async_worker, use_cuda_graph,
    use_cute_dsl_blockscaling_bmm, use_cute_dsl_blockscaling_mm]
  variable: [
    TLLM_OVERRIDE_LAYER_NUM, TLLM_PROFILE_START_STOP, TRTLLM_ENABLE_PDL, TRTLLM_MOE_ENABLE_ALLTOALL_WITHOUT_ALLGATHER,
    TRTLLM_SERVER_DISABLE_GC, TRTLLM_USE_UCX_KVCACHE, TRTLLM_WORKER_DISABLE_GC]

refused:
  value: [context_parallel_size, moe_cluster_parallel_size, visual_gen_args]
  switch: [enable_visual_gen, mm_encoder_only]

missing:
  context_parallel_size: context parallelism
  moe_cluster_parallel_size: clusters of experts
  mm_encoder_only: a server that runs only the vision encoder
  enable_visual_gen: image generation
  visual_gen_args: image generation
as_simulated: {
  agent_percentage: [0], allreduce_strategy: [AUTO], attn_backend: [TRTLLM], backend: [pytorch],
  batch_wait_max_tokens_ratio: [0], batch_wait_timeout_iters: [0], batch_wait_timeout_ms: [0],
  context_parallel_size: [1], enable_autotuner: [true], garbage_collection_gen0_threshold: [20000],
  generation_config: [auto, trtllm], max_beam_width: [1],
  moe_cluster_parallel_size: [1, -1], num_input_processor_workers: [8], num_media_load_workers: [8],
  num_postprocess_workers: [0], num_serve_frontends: [1], sampler_type: [auto],
  scheduler_config.capacity_scheduler_policy: [GUARANTEED_NO_EVICT], stream_interval: [1], use_cuda_graph: [true]}
aliases: {
  tp_size: tensor_parallel_size, pp_size: pipeline_parallel_size, cp_size: context_parallel_size,
  ep_size: moe_expert_parallel_size, cluster_size: moe_cluster_parallel_size,
  free_gpu_memory_fraction: kv_cache_config.free_gpu_memory_fraction,
  kv_cache_free_gpu_memory_fraction: kv_cache_config.free_gpu_memory_fraction, kv_cache_dtype: kv_cache_config.dtype,
  hf_revision: revision, extra_llm_api_options: config, extra_engine_args: config, model_path: model,
  expert_parallel_size: moe_expert_parallel_size}
keys: {
  max_seq_len: max_model_len, max_batch_size: max_num_seqs, max_num_tokens: max_num_batched_tokens,
  kv_cache_config.free_gpu_memory_fraction: gpu_memory_utilization, kv_cache_config.tokens_per_block: block_size,
  kv_cache_config.enable_block_reuse: enable_prefix_caching, kv_cache_config.dtype: kv_cache_dtype,
  kv_cache_config.max_tokens: max_total_tokens,
  speculative_config.max_matching_ngram_size: speculative_config.max_ngram_size,
  speculative_config.speculative_model: speculative_config.model,
  speculative_config.speculative_model_dir: speculative_config.model}
sections: [kv_cache_config, scheduler_config, speculative_config]
prefixes: [TRTLLM_, TLLM_]
