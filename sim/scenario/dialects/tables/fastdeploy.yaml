# The arguments of FastDeploy's API server, under its V1 scheduler. ../table.py says what each heading means.

modelled:
  value: [
    block_size, config, data_parallel_size, gpu_memory_utilization, graph_optimization_config.cudagraph_capture_sizes,
    long_prefill_token_threshold, max_encoder_cache, max_model_len, max_num_batched_tokens, max_num_seqs, model,
    num_gpu_blocks_override, prealloc_dec_block_slot_num_threshold, quantization, speculative_config,
    speculative_config.max_candidate_len, speculative_config.max_ngram_size, speculative_config.method,
    speculative_config.model, speculative_config.mtp_strategy, speculative_config.num_model_steps,
    speculative_config.num_speculative_tokens, speculative_config.verify_strategy, tensor_parallel_size,
    nnodes, swap_space]
  switch: [
    disable_chunked_mm_input, enable_expert_parallel, enable_output_caching, enable_overlap_schedule,
    enable_prefix_caching]
  variable: [FD_ENABLE_MAX_PREFILL, FD_ENC_DEC_BLOCK_NUM, MAX_PREFILL_NUM]

irrelevant:
  value: [
    api_key, cache_queue_port, chat_template, controller_port, controller_ports, dist_init_ip,
    engine_worker_queue_port, host, innode_prefill_ports, ips, kv_cache_ratio, load_choices, load_strategy,
    local_data_parallel_id, max_long_partial_prefills, max_num_partial_prefills, metrics_port, metrics_ports,
    node_rank, num_servers, pd_comm_port, pod_ips, port, ports, rdma_comm_ports, reasoning_parser, revision,
    rsync_config, scheduler_db, scheduler_host, scheduler_password, scheduler_port, scheduler_topic, seed,
    served_model_name, static_decode_blocks, timeout, timeout_graceful_shutdown, tokenizer, tool_call_parser,
    tool_parser_plugin, use_warmup]
  switch: [args, enable_chunked_prefill, enable_mm, enable_mm_output, trust_remote_code]
  variable: [
    FD_BUILDING_ARCS, FD_DEBUG, FD_ENABLE_MULTI_API_SERVER, FD_LOG_BACKUP_COUNT, FD_LOG_DIR, FD_MODEL_CACHE,
    FD_MODEL_SOURCE, FD_USE_HF_TOKENIZER, XPU_VISIBLE_DEVICES]

not_modelled:
  value: [
    cache_transfer_protocol, chunked_moe_size, early_stop_config, eplb_config, graph_optimization_config,
    guided_decoding_backend, guided_decoding_disable_any_whitespace, kvcache_storage_backend, limit_mm_per_prompt,
    logprobs_mode, max_capture_batch_size, max_concurrency, max_logprobs, max_processor_cache, max_waiting_time,
    mm_processor_kwargs, model_config_name, model_impl, override_pooler_config, plas_attention_config, router,
    routing_replay_config, scheduler_expire_period, scheduler_load_shards_num, scheduler_max_size,
    scheduler_min_load_score, scheduler_name, scheduler_reader_batch_size, scheduler_reader_parallel,
    scheduler_release_load_expire_period, scheduler_sync_period, scheduler_ttl, scheduler_writer_batch_size,
    scheduler_writer_parallel, speculative_config.benchmark_mode, speculative_config.enable_draft_logprob,
    speculative_config.min_ngram_size, speculative_config.num_gpu_block_expand_ratio, speculative_config.quantization,
    speculative_config.verify_window, splitwise_role, task, tokenizer_base_url, workers, write_policy]
  switch: [
    disable_custom_all_reduce, disable_sequence_parallel_moe, dynamic_load_weight, enable_chunked_moe,
    enable_early_stop, enable_entropy, enable_eplb, enable_flashinfer_allreduce_fusion, enable_keep_sampling_mask,
    enable_logprob, enable_static_graph_inference, lm_head_fp32, shutdown_comm_group_if_worker_idle, use_cudagraph,
    use_internode_ll_two_stage]
  list: [logits_processors]
  variable: [
    ENABLE_V1_KVCACHE_SCHEDULER, FD_ATTENTION_BACKEND, FD_DISABLE_CHUNKED_PREFILL, FD_MOE_BACKEND, FD_PD_CHANGEABLE,
    FD_SAMPLING_CLASS, FD_USE_DEEP_GEMM, FD_USE_MACHETE]

refused:
  value: [convert, runner]

missing:
  runner: pooling models, which generate no tokens
  convert: pooling models, which generate no tokens
as_simulated: {
  ENABLE_V1_KVCACHE_SCHEDULER: [1], FD_DISABLE_CHUNKED_PREFILL: [0], convert: [auto, none],
  guided_decoding_backend: ['off'], logprobs_mode: [raw_logprobs], max_concurrency: [512], max_waiting_time: [-1],
  model_config_name: [config.json], model_impl: [auto, fastdeploy], runner: [auto, generate],
  scheduler_name: [local], splitwise_role: [mixed], task: [generate], workers: [1]}
keys: {
  max_encoder_cache: encoder_cache_size, enable_overlap_schedule: async_scheduling,
  graph_optimization_config.cudagraph_capture_sizes: cudagraph_capture_sizes, MAX_PREFILL_NUM: max_prefill_batch,
  FD_ENC_DEC_BLOCK_NUM: enc_dec_block_num, swap_space: kv_offloading_size}
sections: [speculative_config, graph_optimization_config]
prefixes: [FD_, FLAGS_]
