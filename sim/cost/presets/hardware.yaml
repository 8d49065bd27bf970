# memory_gb is what a process can use, in 10^9 bytes. Rates are dense peaks; links are one way.
# host_link_gb_s is 80% of a peak: 25 (the default) for PCIe 4, 50 for PCIe 5, and 180 for half of NVLink-C2C.
a100: {source: NVIDIA data sheet (SXM 80 GB), memory_gb: 85.0, bandwidth_gb_s: 2039, tflops: 312, tflops_int8: 624,
  link_gb_s: 300, network_gb_s: 200, mixed_query_tile: 64}
h100: &h100 {source: NVIDIA data sheet (SXM), family: hopper, memory_gb: 85.03, bandwidth_gb_s: 3350, tflops: 989,
  tflops_fp8: 1979, tflops_int8: 1979, link_gb_s: 450, network_gb_s: 400, host_link_gb_s: 50}
h200: {<<: *h100, memory_gb: 150.1, bandwidth_gb_s: 4800}
h800: {<<: *h100, link_gb_s: 200}
h20: {source: published third-party figures, family: hopper, memory_gb: 102.0, bandwidth_gb_s: 4000, tflops: 148,
  tflops_fp8: 296, tflops_int8: 296, link_gb_s: 450, network_gb_s: 200, host_link_gb_s: 50}
b200: &b200 {source: NVIDIA data sheet (HGX), family: blackwell, memory_gb: 191.5, bandwidth_gb_s: 7700, tflops: 2250,
  tflops_fp8: 4500, tflops_int8: 4500, tflops_fp4: 9000, link_gb_s: 900, network_gb_s: 400, host_link_gb_s: 50}
b300: {<<: *b200, memory_gb: 287.4, bandwidth_gb_s: 7750, tflops_int8: 153.5, tflops_fp4: 14000, network_gb_s: 800}
# NVLink joins a whole rack of these, so the rack is the node.
gb200: &gb200 {source: NVIDIA data sheet (NVL72), family: blackwell, memory_gb: 197.6, bandwidth_gb_s: 8000,
  tflops: 2500, tflops_fp8: 5000, tflops_int8: 5000, tflops_fp4: 10000, link_gb_s: 900, cards_per_node: 72,
  network_gb_s: 3600, host_link_gb_s: 180}
gb300: {<<: *gb200, memory_gb: 297.0, tflops_int8: 165, tflops_fp4: 15000, network_gb_s: 7200}
l40s: {source: NVIDIA data sheet, memory_gb: 47.7, bandwidth_gb_s: 864, tflops: 362, tflops_fp8: 733, tflops_int8: 733,
  link_gb_s: 32, network_gb_s: 50, mixed_query_tile: 64}
mi300x: {source: AMD data sheet, memory_gb: 206.1, bandwidth_gb_s: 5300, tflops: 1307, tflops_fp8: 2615,
  tflops_int8: 2615, link_gb_s: 448, network_gb_s: 400, host_link_gb_s: 50}
p800: {source: one third-party table; other reports differ, memory_gb: 96, bandwidth_gb_s: 2400, tflops: 345,
  link_gb_s: 200, network_gb_s: 100, xpu: true}
rtx4090: {source: NVIDIA data sheet; PCIe link as LLMServingSim assumes, memory_gb: 25.25, bandwidth_gb_s: 1008,
  tflops: 165, tflops_fp8: 330, tflops_int8: 660, link_gb_s: 16, network_gb_s: 12.5, mixed_query_tile: 64}
rtxpro6000: {source: NVIDIA data sheet (Server); PCIe link as LLMServingSim assumes, memory_gb: 102.0,
  bandwidth_gb_s: 1597, tflops: 468, tflops_fp8: 936, tflops_int8: 936, tflops_fp4: 1872, link_gb_s: 16,
  network_gb_s: 50, host_link_gb_s: 50, mixed_query_tile: 64}
