# The server arguments of SGLang 0.5.23, with those of earlier releases. ../table.py says what each heading means.

modelled:
  value: [
    attn_dp_size, chunked_prefill_size, config, context_length, dp_size, dtype, ep_size, kv_cache_dtype,
    max_prefill_tokens, max_running_requests, max_total_tokens, mem_fraction_static, model_path, moe_a2a_backend,
    page_size, pp_size, prefill_max_requests, quantization, speculative_algorithm, speculative_draft_model_path,
    speculative_eagle_topk, speculative_num_draft_tokens, speculative_num_steps, tp_size,
    nnodes, scheduler_recv_interval, hicache_host_memory_mode, hicache_ratio, hicache_size]
  switch: [
    disable_overlap_schedule, disable_radix_cache, enable_deepep_moe, enable_dp_attention, enable_ep_moe,
    enable_priority_scheduling, schedule_low_priority_values_first, disable_cuda_graph, enable_hierarchical_cache]

irrelevant:
  value: [
    admin_api_key, api_key, base_gpu_id, chat_template, completion_template, crash_dump_folder, decode_log_interval,
    default_chat_template_kwargs, disaggregation_bootstrap_port, dist_init_addr, dist_timeout, download_dir,
    encoder_bootstrap_port, engine_info_bootstrap_port, export_metrics_to_file_dir, extra_metric_labels,
    fastapi_root_path, file_storage_path, forward_pass_metrics_ipc_name, forward_pass_metrics_worker_id,
    gated_launch_port, gc_warning_threshold_secs, gpu_id_step, grpc_port, grpc_response_timeout_secs,
    hf_chat_template_name, host, kv_events_config, load_publish_endpoint, log_level, log_level_http,
    log_requests_format, log_requests_level, media_url_max_file_size_mb, model_config_parser,
    model_loader_extra_config, modelexpress_config, modelopt_checkpoint_save_path, modelopt_export_path, nccl_port,
    node_rank, otlp_service_name, otlp_traces_endpoint, port, random_seed, reasoning_parser,
    remote_instance_weight_loader_backend, remote_instance_weight_loader_seed_instance_ip,
    remote_instance_weight_loader_seed_instance_service_port, remote_instance_weight_loader_send_weights_group_ports,
    revision, served_model_name, smg_http_sidecar_port, soft_watchdog_timeout, speculative_draft_load_format,
    speculative_draft_model_revision, ssl_ca_certs, ssl_certfile, ssl_keyfile, ssl_keyfile_password,
    startup_weight_load_mode, tokenizer_metrics_custom_labels_header, tokenizer_mode, tokenizer_path,
    tool_call_parser, tool_server, warmups, watchdog_timeout, weight_cache_socket, weight_cache_timeout,
    weight_loader_prefetch_num_threads, weight_version]
  switch: [
    checkpoint_engine_wait_weights_before_ready, collect_tokens_histogram, delete_ckpt_after_loading,
    disable_outlines_disk_cache, enable_cache_report, enable_forward_pass_metrics, enable_metrics,
    enable_metrics_for_all_schedulers, enable_mfu_metrics, enable_p2p_check, enable_request_time_stats_logging,
    enable_response_store, enable_ssl_refresh, export_metrics_to_file, incremental_streaming_output, log_requests,
    pre_warm_nccl, remote_instance_weight_loader_start_seed_via_transfer_engine, return_input_ids, return_output_ids,
    show_time_cost, skip_server_warmup, skip_tokenizer_init, stream_output, stream_response_default_include_usage,
    trust_remote_code, trust_request_chat_template, weight_loader_disable_mmap, weight_loader_drop_cache_after_load,
    weight_loader_prefetch_checkpoints]
  list: [
    allowed_media_domains, bucket_e2e_request_latency, bucket_inter_token_latency, bucket_time_to_first_token,
    custom_weight_loader, generation_tokens_buckets, log_requests_target, model_checksum,
    prefill_delayer_forward_passes_buckets, prefill_delayer_wait_seconds_buckets, prompt_tokens_buckets,
    tokenizer_metrics_allowed_custom_labels, uvicorn_access_log_exclude_prefixes]
  variable: [
    SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN, SGLANG_CACHE_DIR, SGLANG_DG_CACHE_DIR,
    SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT, SGLANG_DISAGGREGATION_WAITING_TIMEOUT, SGLANG_HEALTH_CHECK_TIMEOUT,
    SGLANG_HOST_IP, SGLANG_LOGGING_CONFIG_PATH, SGLANG_PORT, SGLANG_USE_MODELSCOPE]

not_modelled:
  value: [
    asr_max_buffer_seconds, asr_max_concurrent_sessions, attention_backend, batch_notify_size, bf16_gemm_backend,
    boundary_reduction, c128_page_size, constrained_json_max_whitespace_cnt, constrained_json_whitespace_pattern,
    cp_strategy, cpu_offload_gb, cuda_graph_backend_decode, cuda_graph_backend_prefill, cuda_graph_config,
    cuda_graph_max_bs, cuda_graph_max_bs_decode, cuda_graph_max_bs_prefill, cuda_graph_max_seq_len_prefill,
    cuda_graph_prefill_max_context, dcp_comm_backend, debug_tensor_dump_input_file, debug_tensor_dump_output_folder,
    decode_attention_backend, decoupled_spec_bind_endpoint, decoupled_spec_connect_endpoints, decoupled_spec_rank,
    decoupled_spec_role, decrypted_config_file, decrypted_draft_config_file, deepep_config,
    deepep_dispatcher_output_dtype, deepep_mode, deepep_v2_mode, default_priority_value, detokenizer_worker_num,
    device, disaggregation_decode_allocation_policy, disaggregation_decode_extra_slots,
    disaggregation_decode_host_receive_threshold, disaggregation_decode_polling_interval,
    disaggregation_decode_retraction_backup, disaggregation_ib_device, disaggregation_mode,
    disaggregation_transfer_backend, dllm_algorithm_config, dsa_decode_backend, dsa_paged_mqa_logits_backend,
    dsa_prefill_backend, dsa_topk_backend, dsa_triton_union, dsv4_attn_backend, dsv4_prefill_backend,
    dynamic_batch_tokenizer_batch_size, dynamic_batch_tokenizer_batch_timeout, elastic_ep_backend,
    elastic_ep_initial_size, elastic_ep_scale_timeout, encoder_transfer_backend, ep_dispatch_algorithm, ep_join_mode,
    ep_join_rank_offset, ep_num_redundant_experts, eplb_algorithm, eplb_min_rebalancing_utilization_threshold,
    eplb_rebalance_layers_per_chunk, eplb_rebalance_num_iterations, expert_balancedness_report_mode,
    expert_distribution_recorder_buffer_size, expert_distribution_recorder_mode, flashinfer_a2a_dispatch_type,
    flashinfer_allreduce_fusion_backend, flashinfer_mxfp4_moe_precision, flexkv_config_file, forward_hooks,
    fp4_gemm_runner_backend, fp8_gemm_runner_backend, fuseep_mode, grammar_backend, hicache_host_memory_fraction,
    hicache_io_backend, hicache_mem_layout,
    hicache_storage_backend, hicache_storage_backend_extra_config, hicache_storage_prefetch_policy,
    hicache_storage_prefetch_retry_max_attempts, hicache_storage_prefetch_retry_poll_interval, hicache_write_policy,
    hisparse_config, http2_initial_connection_window_size, http2_max_concurrent_streams, hybrid_kvcache_ratio,
    image_processor_backend, init_expert_location, int8_mamba_ckpt_size, json_model_override_args, kt_cpuinfer,
    kt_max_deferred_experts_per_token, kt_method, kt_num_gpu_experts, kt_threadpool_count, kt_weight_path, kv_canary,
    kv_canary_real_data, kv_canary_sweep_interval, limit_mm_data_per_request, linear_attn_backend,
    linear_attn_decode_backend, linear_attn_prefill_backend, linear_attn_verify_backend, linear_replayssm_cache_len,
    lmcache_config_file, load_balance_method, load_format, load_snapshot_publish_interval, lora_backend,
    lora_drain_wait_threshold, lora_eviction_policy, mamba_backend, mamba_cache_philox_rounds,
    mamba_full_memory_ratio, mamba_max_states_per_path, mamba_radix_cache_strategy, mamba_scheduler_strategy,
    mamba_ssm_dtype, mamba_track_interval, max_ep_size, max_loaded_loras, max_lora_chunk_size, max_lora_rank,
    max_loras_per_batch, max_mamba_cache_size, max_micro_batch_size, max_queued_requests, min_free_slots_delay,
    mm_attention_backend, mm_feature_transport, mm_global_cache_backend, mm_io_worker_num,
    mm_preprocess_cache_size_mb, mm_process_config, mm_processor_worker_num, model_impl,
    modelopt_checkpoint_restore_path, modelopt_quant, moe_dense_tp_size, moe_runner_backend, monokernel_backend,
    mooncake_ib_device, msprobe_dump_config, nsa_decode_backend, nsa_prefill_backend,
    num_continuous_decode_steps, num_reserved_decode_tokens, offload_group_size, offload_mode, offload_num_in_group,
    offload_prefetch_step, optimistic_prefill_attempts, paged_experts_num_resident, pdmux_config_path,
    piecewise_cuda_graph_max_tokens, ple_offload_backend, ple_offload_dir, pp_async_batch_depth,
    pp_max_micro_batch_size, preferred_sampling_params, prefill_attention_backend, prefill_decode_interval,
    prefill_decode_interval_min_bs, prefill_delayer_max_delay_ms, prefill_delayer_max_delay_passes,
    prefill_delayer_queue_min_ratio, prefill_delayer_token_usage_low_watermark, prefill_kv_cache_dequant_dtype,
    priority_scheduling_preemption_threshold, qsa_indexer_dtype, quantization_param_path, radix_cache_backend,
    radix_eviction_policy, radix_eviction_policy_config, retraction_policy, return_hidden_states_mode,
    rl_on_policy_target, rl_quant_profile, sampling_backend, sampling_defaults, sampling_mask_max_tokens,
    schedule_conservativeness, schedule_policy, shared_experts_tp_size, sidecar,
    sidecar_args, sm_group_num, spec_trace_dir, speculative_accept_threshold_acc, speculative_accept_threshold_single,
    speculative_adaptive_config, speculative_attention_mode, speculative_dflash_block_size,
    speculative_domino_candidate_pool_size, speculative_draft_attention_backend, speculative_draft_kv_cache_dtype,
    speculative_draft_model_quantization, speculative_draft_sink_size, speculative_draft_window_size,
    speculative_dsa_topk_backend, speculative_dspark_block_size, speculative_dspark_confidence_sts_path,
    speculative_dspark_sps_table_path, speculative_moe_a2a_backend, speculative_moe_runner_backend,
    speculative_ngram_capacity, speculative_ngram_external_corpus_max_tokens, speculative_ngram_external_corpus_path,
    speculative_ngram_external_sam_budget, speculative_ngram_match_type, speculative_ngram_max_bfs_breadth,
    speculative_ngram_max_trie_depth, speculative_ngram_min_bfs_breadth, speculative_token_map, stream_interval,
    swa_full_tokens_ratio, swa_prefix_tails, tbo_token_distribution_threshold, tokenizer_backend,
    tokenizer_worker_num, torch_compile_max_bs, torchao_config, trace_modules, triton_attention_num_kv_splits,
    triton_attention_split_tile_size, unified_cache_external_linker_backend, unified_cache_external_linker_config,
    uno_lora_path, watermark_config, weight_cache_mode]
  switch: [
    abort_on_priority_when_disabled, allow_auto_truncate, constrained_json_disable_any_whitespace,
    dcp_replicate_q_proj, debug_cuda_graph, disable_aiter_allreduce_fusion_in_decode,
    disable_aiter_allreduce_fusion_in_prefill, disable_attn_tp_gather, disable_chunked_prefix_cache,
    disable_cuda_graph_padding, disable_custom_all_reduce, disable_decode_cuda_graph,
    disable_fast_image_processor, disable_flashinfer_autotune, disable_flashinfer_cutlass_moe_fp4_allgather,
    disable_hybrid_swa_memory, disable_mla, disable_piecewise_cuda_graph, disable_prefill_cuda_graph,
    disable_priority_preemption, disable_shared_experts_fusion, disable_tokenizer_batch_decode,
    disaggregation_decode_enable_offload_kvcache, disaggregation_decode_enable_radix_cache,
    disaggregation_enable_kv_checksum, dllm_fdfo, enable_adaptive_dispatch_to_encoder, enable_aiter_allreduce_fusion,
    enable_amd_monokernel, enable_attn_tp_input_scattered, enable_broadcast_mm_inputs_process,
    enable_cp_decode_attn_tp, enable_cudagraph_gc, enable_custom_logit_processor, enable_decoder_swa_bounded_replay,
    enable_deepseek_v4_fp4_indexer, enable_dense_mlp_attn_tp, enable_deterministic_inference, enable_double_sparsity,
    enable_dp_attention_local_control_broadcast, enable_dp_lm_head, enable_draft_weights_cpu_backup,
    enable_dsa_cache_layer_split, enable_dsa_fused_indexer, enable_dynamic_batch_tokenizer, enable_dynamic_chunking,
    enable_elastic_expert_backup, enable_encoder_swa_bounded_replay, enable_eplb, enable_flashinfer_allreduce_fusion,
    enable_flashinfer_cutlass_moe, enable_flashinfer_mla, enable_flashinfer_trtllm_moe, enable_flashmla,
    enable_flexkv, enable_fp32_lm_head, enable_fused_moe_sum_all_reduce, enable_fused_qk_norm_rope,
    enable_hisparse, enable_http2, enable_http_worker_reuseport,
    enable_int8_mamba_checkpoint, enable_kv_cache_sharding, enable_layernorm_sp, enable_layerwise_nvtx_marker,
    enable_lean_attention, enable_linear_replayssm, enable_linear_replayssm_spec, enable_linker_mla_dedup,
    enable_lmcache, enable_lora, enable_lora_overlap_loading, enable_mamba_cache_stochastic_rounding,
    enable_megamoe_for_layernorm_sp, enable_memory_saver, enable_mis, enable_mixed_chunk, enable_mm_global_cache,
    enable_mscclpp, enable_multi_layer_eagle, enable_multimodal, enable_nan_detection, enable_nccl_nvls,
    enable_nvidia_megakernel, enable_page_major_kv_layout, enable_paged_experts, enable_pd_role_switch, enable_pdmux,
    enable_piecewise_cuda_graph, enable_precise_embedding_interpolation, enable_prefill_delayer,
    enable_prefix_mm_cache, enable_profile_cuda_graph, enable_quant_communications, enable_return_aux_hidden_states,
    enable_return_hidden_states, enable_return_indexer_topk, enable_return_routed_experts, enable_scattered_sconv,
    enable_session_radix_cache, enable_shared_experts_attn_tp, enable_single_batch_overlap, enable_streaming_session,
    enable_strict_thinking, enable_symm_mem, enable_tf32_matmul, enable_tokenizer_batch_encode, enable_torch_compile,
    enable_torch_compile_debug_mode, enable_torch_symm_mem, enable_tp_lm_head_all_to_all, enable_trace,
    enable_triton_kernel_moe, enable_two_batch_overlap, enable_unified_cache_external_linker, enable_unified_memory,
    enable_w4a4_mxfp4_megamoe, enable_waterfill, enable_watermark, enable_weights_cpu_backup,
    enforce_disable_flashinfer_allreduce_fusion, enforce_shared_experts_fusion, experts_shared_outer_loras,
    flashinfer_mla_disable_ragged, grpc_mode, language_model_only, language_only, lora_strict_loading,
    lora_use_virtual_experts, mlx_enable_sampling, mm_enable_dp_encoder, ple_offload_embedding,
    prefill_only_disable_kv_cache, prefill_round_robin_balance, quantize_and_serve, sleep_on_idle, smg_grpc_mode,
    speculative_adaptive, speculative_dspark_align_verify_tokens_to_graph_tier, speculative_enable_w4a4_mxfp4_megamoe,
    speculative_use_block_verification, speculative_use_rejection_sampling, strip_thinking_cache,
    triton_attention_reduce_in_fp32, trust_mm_content_hashes, use_ray]
  list: [
    cuda_graph_bs, cuda_graph_bs_decode, cuda_graph_bs_prefill, debug_tensor_dump_layers, encoder_register_urls,
    encoder_urls, flashinfer_autotune_skip_ops, gc_threshold, lora_paths, lora_target_modules, numa_node,
    piecewise_cuda_graph_tokens, return_aux_hidden_state_layer_ids]
  variable: [
    SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION, SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK, SGLANG_ENABLE_JIT_DEEPGEMM,
    SGLANG_ENABLE_SPEC_V2, SGLANG_INIT_NEW_TOKEN_RATIO, SGLANG_PP_LAYER_PARTITION, SGLANG_SET_CPU_AFFINITY,
    SGLANG_SIMULATE_ACC_LEN, SGLANG_TORCH_PROFILER_DIR, SGLANG_USE_AITER, SGL_ENABLE_JIT_DEEPGEMM]

refused:
  value: [attn_cp_size, dcp_size, dllm_algorithm, dwdp_size, moe_dp_size]
  switch: [enable_nsa_prefill_context_parallel, enable_prefill_cp, encoder_only, is_embedding]

missing:
  dcp_size: context parallelism
  attn_cp_size: context parallelism
  enable_prefill_cp: context parallelism
  enable_nsa_prefill_context_parallel: context parallelism
  moe_dp_size: data parallelism of the experts alone
  dwdp_size: weights that data-parallel ranks fetch from each other
  encoder_only: a server that runs only the vision encoder
  is_embedding: pooling models, which generate no tokens
  dllm_algorithm: diffusion language models
as_simulated: {
  asr_max_buffer_seconds: [60], asr_max_concurrent_sessions: [32], attn_cp_size: [1], batch_notify_size: [16],
  bf16_gemm_backend: [auto], boundary_reduction: [auto], c128_page_size: [16], cpu_offload_gb: [0],
  dcp_replicate_q_proj: [], dcp_size: [1], decoupled_spec_role: ['null'], deepep_dispatcher_output_dtype: [auto],
  deepep_mode: [auto], deepep_v2_mode: [direct], detokenizer_worker_num: [1], device: [cuda],
  disaggregation_decode_allocation_policy: [early], disaggregation_decode_host_receive_threshold: [1.0],
  disaggregation_decode_polling_interval: [1], disaggregation_mode: ['null'],
  disaggregation_transfer_backend: [mooncake], dllm_fdfo: [true], dsa_paged_mqa_logits_backend: [auto],
  dsa_topk_backend: [sgl-kernel], dsa_triton_union: [0], dsv4_attn_backend: [auto], dsv4_prefill_backend: [auto],
  dwdp_size: [1], dynamic_batch_tokenizer_batch_size: [32], dynamic_batch_tokenizer_batch_timeout: [0.002],
  elastic_ep_scale_timeout: [600], enable_decoder_swa_bounded_replay: [], enable_dsa_fused_indexer: [],
  enable_fused_qk_norm_rope: [], enable_lean_attention: [], enable_lora: [false], enable_lora_overlap_loading: [],
  enable_multimodal: [], enable_tf32_matmul: [], enable_tp_lm_head_all_to_all: [], encoder_transfer_backend: [auto],
  ep_join_rank_offset: [0], ep_num_redundant_experts: [0], eplb_algorithm: [auto],
  eplb_min_rebalancing_utilization_threshold: [1.0], eplb_rebalance_num_iterations: [1000],
  expert_balancedness_report_mode: ['off'], experts_shared_outer_loras: [], flashinfer_mxfp4_moe_precision: [default],
  fp4_gemm_runner_backend: [auto], fp8_gemm_runner_backend: [auto], fuseep_mode: [2],
  hicache_host_memory_fraction: [0.8], hicache_host_memory_mode: [cache], hicache_io_backend: [kernel],
  hicache_mem_layout: [page_first], hicache_size: [0], hicache_storage_prefetch_policy: [timeout],
  hicache_storage_prefetch_retry_max_attempts: [8], hicache_storage_prefetch_retry_poll_interval: [8],
  hicache_write_policy: [write_through], http2_max_concurrent_streams: [200], image_processor_backend: [auto],
  init_expert_location: [trivial], json_model_override_args: ['{}'], kt_method: [AMXINT4], kt_threadpool_count: [2],
  kv_canary: [none], kv_canary_sweep_interval: [0], linear_attn_backend: [triton], linear_replayssm_cache_len: [16],
  load_balance_method: [auto, round_robin],
  load_format: [auto, safetensors, pt, npcache, dummy, sharded_state, runai_streamer, fastsafetensors, remote, remote_instance, layered],
  load_snapshot_publish_interval: [15], lora_backend: [csgmv], lora_drain_wait_threshold: [0.0],
  lora_eviction_policy: [lru], mamba_backend: [triton], mamba_cache_philox_rounds: [0],
  mamba_max_states_per_path: [-1], mamba_radix_cache_strategy: [auto], mamba_track_interval: [256],
  max_lora_chunk_size: [16], max_loras_per_batch: [8], max_prefill_tokens: [16384], mm_enable_dp_encoder: [],
  mm_global_cache_backend: [mooncake], mm_io_worker_num: [0], mm_processor_worker_num: [0], model_impl: [auto],
  moe_a2a_backend: [none], moe_dp_size: [1], moe_runner_backend: [auto],
  num_continuous_decode_steps: [1], num_reserved_decode_tokens: [512], offload_group_size: [-1], offload_mode: [cpu],
  offload_num_in_group: [1], offload_prefetch_step: [1], optimistic_prefill_attempts: [0],
  ple_offload_backend: [pinned], ple_offload_embedding: [], pp_async_batch_depth: [0],
  prefill_decode_interval_min_bs: [0], prefill_delayer_max_delay_passes: [30], prefill_kv_cache_dequant_dtype: [auto],
  priority_scheduling_preemption_threshold: [10], qsa_indexer_dtype: [auto], radix_eviction_policy: [lru],
  retraction_policy: [length], sampling_defaults: [model], sampling_mask_max_tokens: [4096],
  schedule_conservativeness: [1.0], schedule_policy: [fcfs], sm_group_num: [8],
  speculative_accept_threshold_acc: [1.0], speculative_accept_threshold_single: [1.0],
  speculative_attention_mode: [prefill], speculative_domino_candidate_pool_size: [2048],
  speculative_dsa_topk_backend: [sgl-kernel], speculative_eagle_topk: [1], speculative_enable_w4a4_mxfp4_megamoe: [],
  speculative_ngram_external_corpus_max_tokens: [10000000], speculative_ngram_external_sam_budget: [0],
  speculative_ngram_match_type: [BFS], speculative_ngram_max_bfs_breadth: [10],
  speculative_ngram_max_trie_depth: [18], speculative_ngram_min_bfs_breadth: [1], stream_interval: [1],
  tbo_token_distribution_threshold: [0.48], tokenizer_backend: [huggingface], tokenizer_worker_num: [1],
  torch_compile_max_bs: [32], trace_modules: [request], triton_attention_num_kv_splits: [8],
  unified_cache_external_linker_backend: [mooncake], weight_cache_mode: ['off']}
aliases: {
  fp8_gemm_backend: fp8_gemm_runner_backend, fp4_gemm_backend: fp4_gemm_runner_backend,
  context_bucket: cuda_graph_prefill_max_context, elastic_ep_join_mode: ep_join_mode,
  enable_hicache: enable_hierarchical_cache, hierarchical_sparse_attention_extra_config: hisparse_config,
  model: model_path, grpc_http_sidecar_port: smg_http_sidecar_port, nccl_init_addr: dist_init_addr,
  tensor_parallel_size: tp_size, decode_context_parallel_size: dcp_size, pipeline_parallel_size: pp_size,
  data_parallel_size: dp_size, attention_data_parallel_size: attn_dp_size,
  attention_context_parallel_size: attn_cp_size, moe_data_parallel_size: moe_dp_size, expert_parallel_size: ep_size,
  ep: ep_size, elastic_ep_join_rank_offset: ep_join_rank_offset,
  speculative_draft_model: speculative_draft_model_path, tp: tp_size, dp: dp_size, pp: pp_size}
keys: {
  model_path: model, context_length: max_model_len, max_running_requests: max_num_seqs,
  chunked_prefill_size: max_num_batched_tokens, prefill_max_requests: max_prefills_per_step, page_size: block_size,
  mem_fraction_static: gpu_memory_utilization, tp_size: tensor_parallel_size, dp_size: data_parallel_size,
  pp_size: pipeline_parallel_size, speculative_draft_model_path: speculative_config.model}
other_releases: [
  collect_tokens_histogram, cuda_graph_bs, cuda_graph_max_bs, disable_mla, disable_piecewise_cuda_graph,
  enable_deepep_moe, enable_double_sparsity, enable_ep_moe, enable_flashinfer_cutlass_moe, enable_flashinfer_mla,
  enable_flashinfer_trtllm_moe, enable_flashmla, enable_nan_detection, enable_nsa_prefill_context_parallel,
  enable_piecewise_cuda_graph, enable_triton_kernel_moe, hybrid_kvcache_ratio, mamba_scheduler_strategy,
  max_micro_batch_size, nsa_decode_backend, nsa_prefill_backend, piecewise_cuda_graph_max_tokens,
  piecewise_cuda_graph_tokens, prefill_round_robin_balance, stream_output, torchao_config]
prefixes: [SGLANG_, SGL_]
