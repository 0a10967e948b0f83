# From data sheets: nothing here was measured. `vit_train measure` gives your own machine's figures.
# Peaks: 19.5 TFLOP/s in fp32, 156 in TF32 and 312 in 16 bits; memory 1,555 GB/s; NVLink 300 GB/s each way.
# Assumed: a network card for each GPU, and the latencies; that matmuls reach 70% of the peak, attention 25%, and memory and
# links 80%; that a matmul's operands take their time besides; that libraries take 4 GiB.
description: 8 x A100 SXM 40 GB a host, NVLink and 8 x 200 Gbit/s, from data sheets
device: cuda
ranks_per_host: 8
memory_gib: 36
operation_us: 3
memory_gb_per_second: 1240
dropout_giga_per_second: 390
product_gflops:
  sizes: [64, 256, 1024, 4096, 16384]
  fp32: [6730, 10900, 12800, 13400, 13600]
  tf32: [11800, 35700, 72100, 96800, 106000]
  bf16: [23700, 71400, 144000, 194000, 212000]
  fp16: [23700, 71400, 144000, 194000, 212000]
attention_gflops:
  fp32: 4880
  tf32: 4880
  bf16: 78000
  fp16: 78000
peak_gflops:
  fp32: 19500
  tf32: 156000
  bf16: 312000
  fp16: 312000
within_host:
  latency_us: 2
  gb_per_second: 240
between_hosts:
  latency_us: 8
  gb_per_second: 20
