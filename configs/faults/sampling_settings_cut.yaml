# Greedy requests join one by one, so each step samples more rows than the one before.
faults: [sampling_settings_cut]
engine: {async_scheduling: true, max_prefills_per_step: 1}
numerics: {temperature: 2}
workload:
  requests:
    - {input_len: 30, output_len: 20, temperature: 0}
    - {input_len: 41, output_len: 20, temperature: 0}
    - {input_len: 52, output_len: 20, temperature: 0}
    - {input_len: 63, output_len: 20, temperature: 0}
    - {input_len: 74, output_len: 20, temperature: 0}
    - {input_len: 85, output_len: 20, temperature: 0}
